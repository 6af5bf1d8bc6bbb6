"""The scheduler's queries."""
