"""This package runs a step the fast way: as a captured, planned and partitioned program."""
