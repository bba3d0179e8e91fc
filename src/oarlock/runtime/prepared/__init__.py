"""This package has `prepare`, under which a script keeps its own training loop."""
