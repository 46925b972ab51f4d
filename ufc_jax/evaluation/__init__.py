"""`evaluate` computes metrics for trained models, and `score` for two sets of images."""
