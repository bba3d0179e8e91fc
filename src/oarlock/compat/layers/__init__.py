"""Paddle's vocabulary for building a program. Given tensors, most of it computes at once."""
