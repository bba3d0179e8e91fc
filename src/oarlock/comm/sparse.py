"""Sparse tensors are all-reduced by gathering their entries."""

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError, CollectiveMismatchError
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.transport import Transport


def all_reduce_sparse(transport: Transport, tensor: Tensor, op: ReduceOp) -> None:
    """Sum or average a sparse COO tensor in place. The call always blocks."""
    if op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ArgumentError(f"Sparse tensors can be reduced with SUM or AVG, not {op.name}.")
    mine = tensor.detach().coalesce()
    header = torch.tensor([len(mine.values()), *mine.shape], device=mine.device)
    headers = header.new_empty(transport.size, len(header))
    transport.all_gather_single(headers, header, sync=True)
    counts, shapes = headers[:, 0].tolist(), headers[:, 1:].tolist()
    if any(shape != shapes[0] for shape in shapes):
        raise CollectiveMismatchError(f"The ranks' sparse tensors differ in shape: {shapes}.")

    def joined(entries: Tensor) -> Tensor:
        everyone = entries.new_empty(sum(counts), *entries.shape[1:])
        transport.all_gather(everyone.split(counts), entries, sync=True)
        return everyone

    indices, values = joined(mine.indices().T).T, joined(mine.values())
    if values.dtype in (torch.float16, torch.bfloat16):
        values = values.float()
    total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=False).coalesce()
    with torch.no_grad():
        tensor.copy_(total / transport.size if op == ReduceOp.AVG else total)
