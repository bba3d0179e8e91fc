"""Data parallelism keeps a copy of the model on every rank, and averages the gradients."""
