"""The scheduler's lifecycle."""
