"""NCCL is emulated by a second Gloo backend, which works on the GPU's memory.

A rank that runs alone, in a group from `join_alone`, has peers that all answer as it does itself.
"""

import functools
import types
import weakref

import torch
import torch.distributed as c10d
from torch._C._distributed_c10d import FakeProcessGroup, FakeWork
from torch.utils._pytree import tree_map_only

from emulated_cuda import host_kernels, trace
from emulated_cuda.host_kernels import is_dry, on_host, tensors_in

_LIBRARY = torch.library.Library("c10d", "IMPL")
_GPU, _CPU = torch.device("cuda"), torch.device("cpu")
_alone = types.SimpleNamespace(is_set=False)


class _AnyBackend(type):
    def __instancecheck__(cls, backend):
        return isinstance(backend, c10d.ProcessGroupGloo | FakeProcessGroup)


class ProcessGroupNCCL(metaclass=_AnyBackend):
    Options = type("Options", (), {})

    def __new__(cls, store, rank, size, options):
        if _alone.is_set:
            return FakeProcessGroup._create_internal(rank, size)
        return c10d.ProcessGroupGloo(store, rank, size, timeout=options._timeout)


def join_alone(size):
    """Make this process rank 0 of a job of that size, whose other ranks do not exist.

    Only small tensors get values from then on, so that a model may be of any size.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    _alone.is_set, host_kernels.dry_from = True, 2**18
    FakeProcessGroup._set_sequence_number_for_group = lambda _: None
    c10d.init_process_group("cpu:fake,cuda:nccl", store=FakeStore(), rank=0, world_size=size)


def _once(wait):
    """NCCL's work may be waited for again, where a transfer of Gloo's would hang."""
    done = weakref.WeakSet()

    def wait_once(work, *args):
        if work not in done:
            wait(work, *args)
            done.add(work)
        return True

    return wait_once


def register():
    c10d.Work.wait = _once(c10d.Work.wait)
    c10d.distributed_c10d._NCCL_AVAILABLE = True
    c10d.ProcessGroupNCCL = c10d.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            _LIBRARY.impl(op, functools.partial(_run, op), "CUDA", allow_override=True)


def _run(op, *args):
    names = [each.name for each in op._schema.arguments]
    named, tensors = dict(zip(names, args, strict=False)), tensors_in(args)
    group = c10d.ProcessGroup.unbox(named["process_group"])
    largest = max(args, key=lambda each: sum(x.nbytes for x in tensors_in(each)))
    nbytes, name = sum(x.nbytes for x in tensors_in(largest)), op.overloadpacket.__name__
    trace.record(trace.Collective(name.strip("_"), tensors[0].dtype, nbytes, group.size()))
    if "cuda:nccl" in c10d.get_backend_config(group):
        _check_for_nccl(tensors)
        named |= {"tag": 0} if "tag" in named else {}  # NCCL ignores tags.
    if is_dry(tensors):
        result = FakeWork().boxed()
    else:
        named = tree_map_only(torch.Tensor, on_host, named)
        result = op(*(named | {"process_group": _through_host(group).boxed()}).values())
    work = result[-1] if isinstance(result, tuple) else result
    return work if len(op._schema.returns) == 1 else (args[0], work)


def _check_for_nccl(tensors):
    if {each.device for each in tensors} != {torch.device("cuda", torch.cuda.current_device())}:
        raise RuntimeError("NCCL takes only tensors on the rank's own GPU.")
    if not all(each.is_contiguous() for each in tensors):
        raise ValueError("Tensors must be contiguous")
    if any(each.dtype is torch.int16 for each in tensors):
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")


def _through_host(group):
    """Return a group that sends CPU tensors through this group's backend for GPUs."""
    twin = c10d.ProcessGroup(c10d.HashStore(), group.rank(), group.size())
    twin._register_backend(_CPU, c10d.ProcessGroup.BackendType.CUSTOM, group._get_backend(_GPU))
    return twin
