"""The daemon's side of the client commands. Clients import only `requests` and `views`."""
