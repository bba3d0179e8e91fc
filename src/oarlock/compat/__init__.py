"""This package implements Paddle's static mode, `fluid` and `fleet`.

The compiler never needs it.
"""
