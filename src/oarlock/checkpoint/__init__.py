"""This package keeps state on disk, as distributed checkpoints and as Paddle's files."""
