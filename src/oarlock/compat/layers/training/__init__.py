"""Gradients, and all that turns them into updates."""
