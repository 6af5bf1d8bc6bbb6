"""The daemon's side of the client commands. It checks who may, and asks the scheduler."""
