"""Checks and test tools for other people's resource managers. Import the submodules."""
