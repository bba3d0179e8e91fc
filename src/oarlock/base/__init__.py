"""This is the lowest layer. `errors`, `flags`, `environment`, `host` and `jobdir` need no torch."""
