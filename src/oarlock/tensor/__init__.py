"""Meshes, placements and distributed tensors. A distributed tensor is PyTorch's `DTensor`."""
