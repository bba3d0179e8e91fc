"""This package implements `to_static`: its state, its optimizer step, and its two runners."""
