"""A `DataLoader` of which each rank reads only its share."""
