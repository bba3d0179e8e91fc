"""Groups and collectives. The public functions check their arguments and hand them to the group's
`Transport`: `shm` on one host, or Gloo and NCCL through c10d."""
