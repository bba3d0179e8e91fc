"""A pipeline runs a step in micro-batches, on stages that follow a schedule."""
