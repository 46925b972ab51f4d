"""The list of stages, and the operations built on it: configure, train, load and export."""
