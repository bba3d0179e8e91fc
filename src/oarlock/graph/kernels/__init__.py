"""This package holds the functions that a program calls besides ATen's operators."""
