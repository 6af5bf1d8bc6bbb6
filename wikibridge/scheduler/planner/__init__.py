"""The scheduler's planner."""
