"""Replica checks make sure that state which is replicated stays equal on all ranks."""
