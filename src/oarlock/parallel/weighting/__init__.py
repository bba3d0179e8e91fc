"""These modules weight each rank's loss when the local batches differ in size."""
