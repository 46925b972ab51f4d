"""The training loop, its hooks, optimizers and schedules, and the memory planner."""
