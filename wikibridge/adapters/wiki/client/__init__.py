"""The daemon's side of a Wiki connection: it asks, and mirrors the manager's records."""
