"""ZeRO is data parallelism with sharded optimizer state, gradients and parameters."""
