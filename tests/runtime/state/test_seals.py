"""A seal breaks at every kind of write, and at no plain read."""

import pytest
import torch
from torch import nn

from oarlock.runtime.state.seals import only_read, seal

WRITES = {
    "in place": lambda x: x.detach().add_(1),
    "through data": lambda x: x.data.mul_(2),
    "through an index": lambda x: x.data.__setitem__(0, 5),
    "through the storage": lambda x: x.untyped_storage().fill_(0),
    "through NumPy": lambda x: x.detach().numpy().fill(3),
    "new data": lambda x: setattr(x, "data", torch.zeros(3, 3)),
    "a new view": lambda x: setattr(x, "data", x.data.T),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_breaks_it(write):
    weight = nn.Parameter(torch.ones(3, 3))
    address, first = weight.data_ptr(), seal(weight, 0)
    (weight @ weight).sum().backward()
    assert first.holds(weight)
    with only_read([weight]):
        assert weight.data_ptr() == address
    assert first.holds(weight)
    WRITES[write](weight)
    seal(weight, 0)  # as another step on the same model would
    assert not first.holds(weight)


@pytest.mark.parametrize(
    "export", [torch.Tensor.numpy, torch.from_dlpack, torch.Tensor.share_memory_]
)
def test_memory_to_which_others_may_have_a_pointer_gets_none(export):
    weight = nn.Parameter(torch.ones(3))
    _kept = export(weight.detach())
    assert seal(weight, 0) is None
