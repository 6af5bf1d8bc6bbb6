"""The commands that submit work, simulate policies and check resource managers."""
