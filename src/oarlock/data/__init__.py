"""Slot files, and the datasets that read them."""
