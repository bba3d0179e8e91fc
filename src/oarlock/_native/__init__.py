"""The C extensions work on raw buffers, so one build serves every version of PyTorch."""
