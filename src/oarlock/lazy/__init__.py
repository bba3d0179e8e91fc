"""`LazyGuard`: tensors that have a history in place of memory, until their values are needed."""
