"""The scheduler's placement."""
