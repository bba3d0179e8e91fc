"""Passes of a program over a dataset."""
