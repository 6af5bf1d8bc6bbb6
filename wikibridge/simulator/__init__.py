"""Replays a recorded workload through the daemon's scheduler, on a virtual clock."""
