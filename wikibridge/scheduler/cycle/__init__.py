"""The scheduler's cycle."""
