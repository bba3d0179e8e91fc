"""ZeRO: data parallelism in which the ranks share out optimizer state, gradients and parameters."""
