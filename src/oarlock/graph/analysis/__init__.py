"""These modules read a program without changing it."""
