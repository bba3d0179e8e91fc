"""What a captured step depends on: sizes that may change, and the Python values that it read."""
