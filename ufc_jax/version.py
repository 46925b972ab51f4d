"""The installed version. It has its own module because importing `importlib.metadata` is slow."""

import importlib.metadata

__version__ = importlib.metadata.version("ufc-jax")
