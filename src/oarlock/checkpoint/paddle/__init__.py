"""This package reads and writes Paddle's files, and never runs code from them."""
