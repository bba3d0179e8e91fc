"""These transports run on the Gloo and NCCL backends of `torch.distributed`."""
