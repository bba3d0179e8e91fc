"""`to_static`: the state, the optimizer's step, and the captured and the eager way to run."""
