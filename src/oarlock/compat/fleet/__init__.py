"""This package implements `fleet`: roles, and training against parameter servers."""
