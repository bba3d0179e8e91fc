"""Calls get the functions that are faster on this device."""

import pytest
import torch
from small_programs import assert_computes_the_step, mlp, program_of

from oarlock.graph.kernels import onednn
from oarlock.graph.program import meta_of
from oarlock.spmd.passes.kernel_selection import select_kernels


@pytest.mark.parametrize(
    ("device", "is_faster", "selected"),
    [("cpu", True, ["mm", "mm_1"]), ("cpu", False, []), ("cuda", True, [])],
)
def test_matmuls_go_to_onednn_only_where_it_is_faster(device, is_faster, selected, monkeypatch):
    monkeypatch.setattr(onednn, "is_onednn_faster", lambda: is_faster)
    called = []
    monkeypatch.setattr(onednn, "mm", lambda *given: called.append(1) or torch.mm(*given))
    program = program_of(model := mlp(4, 6))
    program.device_type = device
    select_kernels(program)
    assert [each.name for each in program.calls() if meta_of(each).kernel] == selected
    assert_computes_the_step(program, model)
    assert len(called) == len(selected)
