"""These modules describe a step as one process would run it: its task, call and result."""
