"""This package implements process groups and collectives.

The public functions in `api` check their arguments and pass them to the group's `Transport`, which
is `shm` on one host, or Gloo and NCCL through `c10d`. `watch` finds mismatched calls, lost ranks
and stalls.
"""
