"""Lowering turns a parallel config into a sharding strategy for every operator."""
