"""This package measures how good a model is, with operators and with NumPy accumulators."""
