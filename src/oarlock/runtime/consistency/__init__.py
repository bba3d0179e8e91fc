"""These modules check that all ranks run the same step on the same values."""
