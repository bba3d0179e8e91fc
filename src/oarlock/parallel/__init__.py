"""Eager training on several ranks."""
