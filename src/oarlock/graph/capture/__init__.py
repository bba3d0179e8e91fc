"""Capture turns a step of an unmodified module into a `Program`."""
