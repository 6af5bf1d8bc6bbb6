"""The scheduler's policy."""
