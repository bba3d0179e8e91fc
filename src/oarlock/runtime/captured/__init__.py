"""The fast way to run a step: as a program that was captured, planned and partitioned."""
