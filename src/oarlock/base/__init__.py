"""The ground floor. `errors`, `flags`, `environment`, `host` and `jobdir` load without torch."""
