"""A region of pointwise operators and reductions runs as one kernel: C on CPUs, Inductor on GPUs.

`spmd/passes/fusion` finds the regions, and this package compiles and runs them.
"""
