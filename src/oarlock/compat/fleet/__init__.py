"""`fleet`: roles, and training against parameter servers."""
