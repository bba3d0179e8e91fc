"""Under `LazyGuard`, tensors have a history in place of memory until their values are needed."""
