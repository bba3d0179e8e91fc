"""This package holds the IR, `Program`, and captures a training step into it."""
