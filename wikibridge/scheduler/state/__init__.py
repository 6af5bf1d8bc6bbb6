"""The scheduler's state."""
