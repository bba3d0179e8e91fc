"""Keeping state on disk: distributed checkpoints, and Paddle's files."""
