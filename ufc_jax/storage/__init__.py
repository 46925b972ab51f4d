"""Workdirs, checkpoints, exports, caches and format migrations, for any kind of model."""
