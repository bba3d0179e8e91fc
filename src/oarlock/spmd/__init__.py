"""One program and its `Sharding` in, one program for each rank out."""
