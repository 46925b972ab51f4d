"""Reads images, captions and other columns from a user's files, and batches them as arrays."""
