"""Guards tell whether the Python values that a capture read are still the same."""
