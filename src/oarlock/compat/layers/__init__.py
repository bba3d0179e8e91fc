"""This package has Paddle's layers and optimizers. Given tensors, most of them compute at once."""
