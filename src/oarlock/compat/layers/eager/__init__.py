"""This package implements Paddle's `dygraph` on PyTorch's eager mode."""
