"""This package starts and supervises the ranks of one host. Importing it does not load torch."""
