"""This package has meshes, placements and distributed tensors, which are PyTorch's `DTensor`s."""
