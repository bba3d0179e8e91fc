"""This package steps any `torch.optim` optimizer over sharded parameters, gradients and state."""
