"""Paddle's `dygraph`, which is PyTorch's eager mode."""
