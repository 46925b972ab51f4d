"""The controls of the stage-two transformers, one module each.

They import JAX and NumPy lazily, so that `generate --help` can list them without loading either.
"""
