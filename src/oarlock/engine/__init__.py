"""Runs programs: `to_static`, and the `DistModel` that it returns."""
