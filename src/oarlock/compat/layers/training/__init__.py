"""This package computes gradients, and turns them into updates."""
