"""Image grids and charts."""
