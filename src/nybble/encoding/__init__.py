"""Float weights to blocks, for one tensor at a time."""
