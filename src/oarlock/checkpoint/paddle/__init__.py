"""Paddle's pickled files, read without running code from them."""
