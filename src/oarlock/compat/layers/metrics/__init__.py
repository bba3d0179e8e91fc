"""How good a model is: as operators, and as NumPy accumulators."""
