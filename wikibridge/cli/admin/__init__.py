"""The commands that set a site up and run its daemons."""
