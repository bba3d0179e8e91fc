"""Every rule, in every strategy that it offers, against the unsharded operator."""

import functools

import pytest
import torch
from rule_examples import EXAMPLES, checkable_rules, outcome, run_example
from simulated_ranks import StrategyChecker, check_pointwise_operators

from oarlock.graph.program import meta_of
from oarlock.spmd.placement import PARTIAL, GroupedShard
from oarlock.spmd.use_def import UseDefGraph

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|non-contiguous)")


def only_call(target, function, *shapes):
    """The operator as its rule sees it, and the rule."""
    use_def = UseDefGraph(run_example(function, *shapes)[0])
    node = next(each for each in use_def.ops if each.target is target)
    return use_def.ops[node], use_def.rules[node]


@functools.cache
def operators_checked_by(name):
    (checker := StrategyChecker()).check(*run_example(*EXAMPLES[name]))
    return checker.sharded


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_strategy_gives_the_unsharded_result(name):
    assert operators_checked_by(name)


@pytest.mark.thorough
def test_every_rule_has_an_example():
    unchecked = checkable_rules().difference(*map(operators_checked_by, EXAMPLES))
    assert not unchecked, "Add a call of each of these to EXAMPLES, with dims of 6 or more."


@pytest.mark.thorough
def test_every_operator_that_is_tagged_pointwise_can_be_sharded_so():
    checker = StrategyChecker()
    tagged = check_pointwise_operators(checker)
    assert {aten.where.self, aten.clamp.Tensor} < tagged <= checker.sharded


@pytest.mark.parametrize("name", [each for each in EXAMPLES if each != "random"])
def test_the_captured_program_computes_what_autograd_does(name):
    function, *shapes = EXAMPLES[name]
    program, values = run_example(function, *shapes)
    inputs = [values[program.inputs[str(i)]].clone().requires_grad_() for i in range(len(shapes))]
    loss, results = outcome(function, inputs)
    loss.backward()
    torch.testing.assert_close(
        [values[x] for x in program.outputs.results[: len(results)]], results
    )
    gradients = {str(i): each.grad for i, each in enumerate(inputs) if each.grad is not None}
    torch.testing.assert_close(
        {k: values[x] for k, x in program.outputs.gradients.items()}, gradients
    )


@pytest.mark.parametrize(
    ("source", "target", "stays_partial"),
    [
        (torch.bfloat16, torch.float32, True),
        (torch.float32, torch.bfloat16, False),
        (torch.bfloat16, torch.float16, False),
        (torch.float32, torch.int64, False),
        (torch.float32, torch.bool, False),
    ],
)
def test_only_a_widening_cast_comes_before_the_sum(source, target, stays_partial):
    use_def = UseDefGraph(run_example(lambda x: (x.detach().to(source).to(target), x), (6,))[0])
    _, cast = (
        x for x in use_def.ops if x.target is aten._to_copy.default and not meta_of(x).backward
    )
    assert bool(use_def.partials(cast)) == stays_partial


@pytest.mark.parametrize("name", ["all", "any", "_is_all_true", "_is_any_true"])
def test_the_truth_of_a_sharded_tensor_takes_no_gather(name):
    op, rule = only_call(aten.sum.dim_IntList, lambda x: (getattr(x > 0, name)(), x), (6, 7))
    assert op.type().dtype is torch.int64
    assert rule.strategy_for(op, 0, GroupedShard(0, 1, 2)).outputs == (PARTIAL,)
