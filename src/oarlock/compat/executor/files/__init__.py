"""These modules save and load a program's variables, its tables, and inference models."""
