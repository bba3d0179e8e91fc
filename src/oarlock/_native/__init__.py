"""The C core. It works on raw buffers, so one build serves every PyTorch."""
