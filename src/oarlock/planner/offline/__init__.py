"""Offline planning builds a model from its config and traces it, without a job or a GPU."""
