"""Callbacks of the training loop. `base` defines the interface, and `defaults` their order."""
