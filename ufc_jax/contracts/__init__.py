"""What a system gives the rest of the package: its stages, its model and its controls."""
