"""Tokenizers, pretrained text encoders, and the base classes of text-conditioned models."""
