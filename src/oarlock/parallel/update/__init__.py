"""One step of any `torch.optim` optimizer over sharded parameters, gradients and state."""
