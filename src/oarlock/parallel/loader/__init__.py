"""The sharded loader wraps a `DataLoader` so that each rank reads only its own samples."""
