"""PyTorch's own samples of its operators check the decompositions and the sharding rules."""

import collections

import pytest
import torch
from opinfo_samples import UNINITIALIZED, a_few_samples, all_samples, without_reseeding
from rule_examples import EXAMPLES, checkable_rules, run_example
from simulated_ranks import (
    StrategyChecker,
    captured,
    check_pointwise_operators,
    evaluated,
    tolerances,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from oarlock.base.errors import CaptureError, UnfitCallError
from oarlock.graph.program import is_random

pytestmark = pytest.mark.filterwarnings("ignore")

#: It writes its noise into one argument and returns another tensor, which no program can record.
UNRECORDABLE = "nn.functional.rrelu"


class Case:
    """A call, with the state that capture needs for it and what PyTorch makes of it."""

    def __init__(self, function, args, kwargs, channels_last=False):
        self._function, self._channels_last = function, channels_last
        self._leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self.state = {
            str(index): each.detach().clone(memory_format=torch.contiguous_format)
            for index, each in enumerate(self._leaves)
            if isinstance(each, torch.Tensor)
        }
        for key, each in self.state.items():
            each.requires_grad_(self._leaves[int(key)].requires_grad)
        self._cotangents = {}

    def results(self, state):
        leaves = [state.get(str(index), each) for index, each in enumerate(self._leaves)]
        if self._channels_last:
            leaves = pytree.tree_map_only(torch.Tensor, _with_channels_last, leaves)
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        results = pytree.tree_leaves(self._function(*args, **kwargs))
        return [each for each in results if isinstance(each, torch.Tensor)]

    def loss(self, results):
        return sum((results[i] * each).real.sum() for i, each in self._cotangents.items())

    def eagerly(self):
        """The results, the gradients and the state afterwards."""
        state = {
            k: x.detach().clone().requires_grad_(x.requires_grad) for k, x in self.state.items()
        }
        results = self.results(state)
        self._cotangents = {
            i: torch.randn(x.shape, dtype=x.dtype) for i, x in enumerate(results) if x.requires_grad
        }
        try:
            self.loss(results).backward()
        except (AttributeError, RuntimeError):  # PyTorch has no gradient for this call
            self._cotangents = {}
            self.state = {key: each.detach() for key, each in self.state.items()}
            return results, {}, state
        return results, {k: x.grad for k, x in state.items() if x.grad is not None}, state

    def step(self, state=None):
        results = self.results(state or self.state)
        return self.loss(results), results

    def runs_on_fake_tensors(self):
        try:
            with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False) as mode:
                loss, _ = self.step({k: mode.from_tensor(x) for k, x in self.state.items()})
                if self._cotangents:
                    loss.backward()
        except Exception:
            return False
        return True


def _with_channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


class Trial:
    """Goes on after a fault, so that one run lists them all."""

    def __init__(self):
        self.strategies = StrategyChecker()
        self.outcomes = collections.Counter()
        self.faults = []

    def add(self, info, dtype, index, sample):
        args = sample.input, *sample.args
        try:
            with without_reseeding():
                outcome = self._outcome(info, args, sample.kwargs, channels_last=index % 2 == 1)
        except Exception as error:
            outcome = "fault"
            self.faults.append(f"{info.full_name}, {dtype}, sample {index}: {error!r}")
        self.outcomes[outcome] += 1

    def _outcome(self, info, args, kwargs, channels_last):
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(each.layout is not torch.strided for each in tensors):
            return "sparse"
        torch.manual_seed(0)
        case = Case(info.op, args, kwargs, channels_last)
        try:
            results, gradients, state = case.eagerly()
        except RuntimeError:
            return "invalid"
        try:
            program, inputs = captured(case.step, case.state)
        except CaptureError as error:
            is_unexplained = isinstance(error, UnfitCallError) and info.name != UNRECORDABLE
            if is_unexplained and case.runs_on_fake_tensors():
                raise
            return "refused"
        values = evaluated(program, inputs)
        self.strategies.check(program, values)
        got = [[values[each] for each in program.outputs.results[: len(results)]]]
        got += [{key: values[x] for key, x in table.items()} for table in program.outputs[1:]]
        got[2] = {key: got[2].get(key, each) for key, each in case.state.items()}
        wanted = [results, gradients, state]
        if info.name in UNINITIALIZED or any(is_random(x) for x in program.graph.nodes):
            got, wanted = pytree.tree_map(torch.zeros_like, (got, wanted))
        torch.testing.assert_close(got, wanted, **tolerances([*tensors, *results]))
        return "equal"

    def assert_sound(self):
        assert not self.faults, "\n".join(self.faults)
        # Most of the others have a result whose shape depends on data.
        assert self.outcomes["equal"] > 0.85 * self.outcomes.total(), self.outcomes


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_a_few_samples_of_each_operator():
    trial = Trial()
    for each in a_few_samples(3):
        trial.add(*each)
    trial.assert_sound()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_all_samples_and_that_no_rule_is_left_out():
    trial = Trial()
    for each in all_samples():
        trial.add(*each)
    checker = trial.strategies
    trial.assert_sound()
    # OpInfo has no sample for our own operators, nor for some overloads.
    assert len(checkable_rules() & checker.sharded) > 0.85 * len(checkable_rules())
    for example in EXAMPLES.values():
        checker.check(*run_example(*example))
    wanted = checkable_rules() | check_pointwise_operators(checker)
    assert sorted(map(str, wanted - checker.sharded)) == []
