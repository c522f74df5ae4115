"""Role makers: each learns the plan in its own way, and shares the rest with the base."""
