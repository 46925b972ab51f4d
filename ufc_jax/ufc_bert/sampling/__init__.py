"""Samplers that decode image tokens from the transformer's predictions."""
