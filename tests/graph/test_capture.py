"""Capture in one process: its programs, its checks, and the Python that it follows.

PYTEST_DONT_REWRITE, since a capture reads the bytecode of the models' `assert`s.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import math
import random
import threading
import time
import types

import architectures
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from oarlock.base.errors import CaptureError
from oarlock.graph.capture.step import LOSS_WEIGHT, SideEffectError, batch_key, capture
from oarlock.graph.codegen import SIZES, to_function
from oarlock.graph.guards.check import Guards, have_settled
from oarlock.graph.program import TensorType, name_of
from oarlock.graph.sizes import Size

SYMBOLS = ("samples", "length")
SCALE = 2.0


class Net(nn.Module):
    """Its loss is the mean square of `function(self, x)`."""

    def __init__(self, function=lambda self, x: self.layer(x), **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x).square().mean()


class Language(nn.Module):
    def __init__(self, name, **settings):
        super().__init__()
        self.model = architectures.build(name, **settings)

    def forward(self, ids, mask=None):
        return self.model(input_ids=ids, attention_mask=mask, labels=ids).loss


def after(action, **attributes):
    """A model that does something else first."""

    def function(self, x):
        action(self, x)
        return self.layer(x)

    return Net(function, **attributes)


def sample(samples=3, length=5):
    return torch.rand(samples, length, 4) + 0.1


def tokens(samples, length):
    batch = architectures.batch("gpt2", samples, length)
    return batch["input_ids"], batch["attention_mask"]


def state_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def sizes_of(tensor):
    return dict(zip(SYMBOLS, tensor.shape, strict=False))


def captured(model, *batch, symbolic=False):
    def type_of(x):
        leading = itertools.starmap(Size.opaque, sizes_of(x).items()) if symbolic else x.shape[:2]
        return TensorType((*leading, *x.shape[2:]), x.dtype)

    def step(tensors, _):
        return (loss := model(*tensors)), loss

    trained = [key for key, each in model.named_parameters() if each.requires_grad]
    types = [*map(type_of, batch or [sample()])]
    return capture(step, [model], state_of(model), trained, types, torch.device("cpu"))


@torch.no_grad()
def run(result, model, *batch):
    inputs = state_of(model) | result.constants | {batch_key(i): x for i, x in enumerate(batch)}
    inputs |= {LOSS_WEIGHT: torch.ones(()), SIZES: sizes_of(batch[0])}
    return to_function(result.program)(inputs)


def assert_computes_the_same(result, model, *batch):
    assert result.side_effect is None
    assert result.holds_at(sizes_of(batch[0]))
    results, gradients, updates = run(result, model, *batch)
    assert result.passes_checks(results)
    plain = copy.deepcopy(model)
    (loss := plain(*batch)).backward()
    assert_close(results[0], loss)
    expected = {key: x.grad for key, x in plain.named_parameters() if x.grad is not None}
    assert_close(gradients, expected)
    assert_close(state_of(model) | updates, state_of(plain))


def count_of(result, name):
    return sum(name in name_of(each.target) for each in result.program.calls())


def asserts(_, x):
    assert (x > 0).all()


def asserts_not(_, x):
    assert not (x < 0).any(), "negative"


def raises_if(_, x):
    if x.min() < 0:
        raise ValueError(f"{x.shape} has a negative value")


def asserts_two(_, x):
    assert x.max() < 9
    assert x.min() > 0 and x.isfinite().all()  # noqa: PT018


def asserts_item(_, x):
    assert x.min().item() >= 0


def asserts_chain(_, x):
    assert 0 <= x.min().item() < 9


def asserts_close(_, x):
    assert torch.allclose(x, x.abs())
    assert torch.equal(x, x.relu())


CHECKS = [
    *(asserts, asserts_not, raises_if, asserts_two, asserts_item, asserts_chain, asserts_close),
    lambda _, x: torch._assert_async(x.min() > 0),
    lambda _, x: torch._check_tensor_all(x > 0),
    lambda _, x: distributions.Normal(0.0, x),
    lambda _, x: distributions.Exponential(1.0).log_prob(x),
    lambda _, x: torch.linalg.cholesky(x.diag_embed()),
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_is_made_at_every_step(check):
    model, x = after(check), sample()
    result = captured(model)
    assert_computes_the_same(result, model, x)
    x[1, 2, 3] = -1
    with pytest.raises((AssertionError, ValueError, RuntimeError)):
        model(x)
    assert not result.passes_checks(run(result, model, x)[0])


def test_a_check_at_the_end_of_a_deep_model():
    def function(self, x):
        for _ in range(600):
            x = x.sin()
        assert x.isfinite().all()
        return self.layer(x)

    assert_computes_the_same(captured(model := Net(function)), model, sample())


def test_distributions_check_their_arguments_with_symbolic_sizes():
    def function(self, x):
        logits = self.layer(x)
        first, second = (distributions.Normal(each, x) for each in (logits, -logits))
        choice = distributions.Categorical(logits=logits)
        divergence = distributions.kl_divergence(first, second).sum(-1)
        return choice.log_prob(x.argmax(-1)) + choice.entropy() + divergence

    result = captured(model := Net(function), symbolic=True)
    assert result.assumed
    assert_computes_the_same(result, model, sample(4, 7))


def raises_in_one_case_of_two(self, x):
    if x.min() < 0:
        if self.training:
            x = -x
        else:
            raise ValueError
    return self.layer(x)


def keeps_the_number(self, x):
    assert (least := x.min().item()) > 0  # noqa: RUF018
    return self.layer(x) * least


def asks_a_function(self, x):
    assert math.isfinite(x.sum())
    return self.layer(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x if x.sum() > 0 else -x),
        lambda self, x: self.layer(x) * x.max().item(),
        lambda self, x: self.layer(x[x.sum(-1) > 2]),
        *(raises_in_one_case_of_two, keeps_the_number, asks_a_function),
    ],
)
def test_a_branch_on_data_is_no_check(function):
    with pytest.raises(CaptureError, match=r"(?s)test_capture.py:\d+.*(reads a|depends on data)"):
        captured(Net(function))


def attends(self, x, window=math.inf):
    steps = torch.arange(x.shape[1])
    distance, heads = steps[:, None] - steps, self.layer(x)[:, None]
    mask = (distance >= 0) & (distance < window)
    return F.scaled_dot_product_attention(heads, heads, heads, mask)


def writes_through_views(self, x):
    y, twin = self.layer(x) * 2, x * 2
    y[:, 1:] += x[:, :-1]
    twin.transpose_(0, 1).data += 1
    return y + twin.transpose(0, 1) + x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x.flatten(0, 1)).view(x.shape[0], -1).mean(0),
        lambda self, x: self.layer(x)[:, 1:] / math.prod(x.shape) ** 0.5,
        lambda self, x: self.layer(torch.cat([x, x[:, :1]], 1)).softmax(1),
        lambda self, x: self.layer(x) * torch.arange(x.shape[1])[:, None] / x.shape[1],
        lambda self, x: F.pad(self.layer(x), (0, 0, 0, x.shape[1] // 2)).cumsum(1),
        *(attends, writes_through_views),
    ],
)
def test_a_program_holds_at_other_sizes(function):
    result = captured(model := Net(function), symbolic=True)
    for sizes in (3, 5), (2, 8), (7, 7):
        assert_computes_the_same(result, model, sample(*sizes))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x) * (2 if x.shape[1] > 6 else 3),
        lambda self, x: self.layer(x) * (2 if torch.arange(x.shape[1]).max() >= 6 else 3),
        functools.partial(attends, window=6),
    ],
)
def test_a_program_knows_the_sizes_at_which_python_takes_another_path(function):
    short = captured(model := Net(function), sample(3, 5), symbolic=True)
    assert_computes_the_same(short, model, sample(2, 6))
    assert not short.holds_at(sizes_of(sample(3, 7)))
    assert_computes_the_same(captured(model, sample(3, 7), symbolic=True), model, sample(2, 9))


def test_a_size_that_python_has_counted_to_is_fixed():
    model = Net(lambda self, x: sum(self.layer(x[:, i]) for i in range(x.shape[1])))
    result = captured(model, symbolic=True)
    assert_computes_the_same(result, model, sample(6, 5))
    assert not result.holds_at(sizes_of(sample(3, 6)))
    assert "length" not in str(result.program)


def test_a_causal_mask_is_not_made_even_if_its_size_changes():
    result = captured(Net(attends), symbolic=True)
    assert not count_of(result, "arange")


@pytest.mark.quick_with(name="llama")
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "bert", "t5", "mixtral", "xlm"])
def test_transformers_capture_once_for_all_sizes(name):
    result = captured(model := Language(name), *tokens(4, 16), symbolic=True)
    assert_computes_the_same(result, model, *tokens(3, 23))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_matmul(dtype):
    def function(self, x):
        offsets = (x[0, :3, 0] * 5).int().cumsum(0, dtype=torch.int32).clamp(max=14)
        offsets[-1] = 15
        return F.grouped_mm(x.flatten(0, 1).repeat(1, 2).to(dtype), self.experts, offs=offsets)

    model = Net(function, experts=nn.Parameter(torch.randn(3, 8, 16, dtype=dtype)))
    assert_computes_the_same(captured(model), model, sample())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_computed_again(use_reentrant):
    """So BatchNorm's statistics move twice, as they do in PyTorch."""

    def function(self, x):
        return checkpoint(self.block, self.layer(x).flatten(0, 1), use_reentrant=use_reentrant)

    model = Net(function, block=nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)))
    result = captured(model, symbolic=True)
    assert count_of(result, "tanh") - count_of(result, "tanh_backward") == 2
    assert all(each.grad is None for each in model.parameters())
    assert_computes_the_same(result, model, sample(2, 7))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_transformers_gradient_checkpointing(use_reentrant, has_mask):
    model = Language("llama", use_cache=False)
    model.model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    result = captured(model, *tokens(4, 16)[: 1 + has_mask], symbolic=True)
    assert count_of(result, "silu") - count_of(result, "silu_backward") == 4
    assert_computes_the_same(result, model, *tokens(3, 9)[: 1 + has_mask])


def test_the_order_in_which_a_set_is_walked_does_not_show():
    def function(self, x):
        makers = {
            "ramp": lambda: torch.arange(4) * torch.tensor([0.5]),
            "wave": lambda: x.sin().chunk(2, -1)[1].sum() + torch.tensor([1.0, 2, 3, 4]),
        }
        tables = {kind: makers[kind]() for kind in self.kinds}
        for kind in self.kinds:
            setattr(self, kind, tables[kind])
        return self.layer(x * tables["ramp"]) + tables["wave"]

    models = [Net(function, kinds=each) for each in itertools.permutations(["ramp", "wave"])]
    first, second = map(captured, models)
    assert str(first.program) == str(second.program)
    assert_close(first.constants, second.constants)
    assert_computes_the_same(second, models[1], sample())


def test_weights_keep_their_class_and_their_attributes():
    def function(self, x):
        weights = [each for each in self.parameters() if isinstance(each, nn.Parameter)]
        return self.layer(x) + sum(getattr(each, "decay", 0) * each.sum() for each in weights)

    model, x = Net(function), sample()
    model.layer.bias.decay = 3.0
    result = captured(model)
    assert_close(run(result, model, x)[0][0], model(x))
    guards = Guards(result.reachable)
    assert guards.replacements() == {}
    model.layer.weight.decay = 1.0
    assert guards.replacements() is None


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda self, x: setattr(self.layer.weight, "data", self.layer.weight.data.t()), ".data"),
        (lambda self, x: setattr(self.kept, "data", x), ".data"),
        (lambda self, x: self.zero_grad(), ".grad"),
        (lambda self, x: (self.kept * x).sum().backward(), "calls backward"),
        (lambda self, x: x.to_sparse(), "sparse"),
    ],
)
def test_what_bypasses_the_operators_is_refused(action, reason):
    model = after(action, kept=torch.ones(4, requires_grad=True))
    with pytest.raises(CaptureError, match=reason):
        captured(model)
    assert_close(model.kept, torch.ones(4))
    assert model.kept.grad is None


def test_assignments_wait_until_the_program_has_run():
    def remember(self, x):
        self.calls += 1
        self.notes["mean"] = x.mean()

    model, x = after(remember, calls=0, notes={}), sample()
    result = captured(model)
    assert (result.side_effect, model.calls, model.notes) == (None, 0, {})
    result.assign(run(result, model, x)[0])
    assert_close((model.calls, model.notes), (1, {"mean": x.mean()}))


def test_a_kept_view_of_a_weight_is_told_from_one_of_a_result_of_the_same_shape():
    def keeping(index):
        def action(self, _):
            self.kept = [each.t() for each in (self.layer.weight * 2, self.layer.weight)][index]

        return captured(after(action)).side_effect

    assert keeping(0) is None
    assert "view of a weight" in keeping(1)


@dataclasses.dataclass
class Options:
    scale: float = 2.0
    unread: int = 0


class Slotted:
    __slots__ = ("scale",)
    shared = 2.0

    def __init__(self):
        self.scale = 2.0


def holdings():
    return {
        "history": [1.0],
        "recent": collections.deque([1.0], maxlen=1),
        "seen": {1},
        "notes": {"old": 1},
        "array": np.ones(2),
        "python": random.Random(0),
        "numpy": np.random.default_rng(0),
    }


def contents_of(model):
    held = {name: getattr(model, name) for name in holdings()}
    held |= {"python": model.python.getstate(), "numpy": model.numpy.bit_generator.state}
    shared = random.getstate(), np.random.get_state()
    return repr((held, shared, sorted(vars(model)), len(model.layer._forward_hooks)))


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda self, x: self.history.append(x.mean()), "changes a list"),
        (lambda self, x: self.recent.append(2.0), "changes a deque"),
        (lambda self, x: self.seen.add(2), "changes a set"),
        (lambda self, x: self.notes.pop("old"), "deletes 'old'"),
        (lambda self, x: self.array.fill(3), "writes into a ndarray"),
        (lambda self, x: setattr(self, "options", Options()), "keeps a Options as 'options'"),
        (lambda self, x: self.layer.register_forward_hook(lambda *_: None), "keeps <lambda>"),
        (lambda self, x: self.python.random(), "random"),
        (lambda self, x: self.numpy.normal(), "random"),
        (lambda self, x: random.uniform(0, 1), "random"),
        (lambda self, x: np.random.rand(), "random"),
        (lambda self, x: np.random.default_rng().normal(), "differs from step to step"),
        (lambda self, x: time.time(), "differs from step to step"),
        (lambda self, x: torch.Generator().seed(), "differs from step to step"),
        (lambda self, x: x.mul_(2), "writes into a tensor of its batch"),
        (lambda self, x: self.layer.bias.requires_grad_(False), "layer.bias requires a gradient"),
        (lambda self, x: self.layer.bias.register_hook(torch.neg), "hook to layer.bias"),
        (lambda self, x: setattr(self.layer.bias, "uses", 1), "attribute of layer.bias"),
    ],
)
def test_a_side_effect_is_found_and_undone(action, reason):
    model = after(action, **holdings())
    before = contents_of(model)
    assert reason in captured(model).side_effect
    assert contents_of(model) == before


def swallows(*_):
    try:
        print("step")
    except BaseException:
        return


@pytest.mark.parametrize(
    "action",
    [
        lambda self, x: print("step"),
        lambda self, x: self.say("step"),
        lambda self, x: threading.Thread(target=print, args=["step"]).start(),
        lambda self, x: logging.getLogger(__name__).warning("step"),
        lambda self, x: self.path.write_text("step"),
        lambda self, x: next(self.count),
        lambda self, x: self.kept.tolist(),
        swallows,
    ],
)
def test_what_cannot_be_undone_is_stopped_before_it_happens(action, tmp_path, capsys, caplog):
    held = {"say": functools.partial(print, flush=True), "kept": torch.ones(1)}
    model = after(action, path=tmp_path / "log", count=itertools.count(), **held)
    with pytest.raises(SideEffectError):
        captured(model)
    assert (capsys.readouterr().out, caplog.text) == ("", "")
    assert (next(model.count), model.path.exists()) == (0, False)


def test_what_ends_with_the_step_is_no_side_effect():
    @functools.cache
    def table(width):
        return torch.arange(width)

    def function(self, x):
        terms, options = [], Options()
        options.scale = math.sqrt(np.prod([2, 8]).item())
        terms.append(x * options.scale * table(4))
        logging.getLogger(__name__).debug("%s", sorted({f"{len(terms)}"}))
        self.history.append(0)
        self.history.pop()
        return self.layer(terms[0])

    model = Net(function, history=[], count=itertools.count())
    assert_computes_the_same(captured(model), model, sample())


def reader():
    """A model that reads a number from every kind of place, and a way to change its closure."""
    weight = 2.0

    def function(self, x, default={"scale": 2.0}):  # noqa: B006
        numbers = [weight, SCALE, default["scale"], self.scale, self.options.scale, *self.array]
        numbers += [self.nested["scales"][0], self.slotted.scale, self.slotted.shared]
        numbers += [getattr(self, "absent", 1), getattr(self.settings, self.key)]
        numbers += [logging.getLogger(__name__).isEnabledFor(logging.DEBUG), *self.empty.values()]
        return self.layer(x) * float(sum(numbers)) * self.gain

    def reweigh(value):
        nonlocal weight
        weight = value

    held = {"options": Options(), "nested": {"scales": [2.0]}, "slotted": Slotted(), "empty": {}}
    held |= {"settings": types.SimpleNamespace(computed_7=1), "key": f"computed_{7}"}
    return Net(function, scale=2.0, array=np.ones(2), gain=torch.ones(4), **held), reweigh


CHANGES = {
    "closure": lambda model, patch, reweigh: reweigh(3.0),
    "global": lambda model, patch, _: patch.setitem(globals(), "SCALE", 3.0),
    "default": lambda model, *_: model.function.__defaults__[0].update(scale=3.0),
    "attribute": lambda model, *_: setattr(model, "scale", 3.0),
    "type": lambda model, *_: setattr(model, "scale", 2),
    "dataclass": lambda model, *_: setattr(model.options, "scale", 3.0),
    "nested item": lambda model, *_: model.nested["scales"].insert(0, 3.0),
    "new key": lambda model, *_: model.empty.update(extra=1),
    "slot": lambda model, *_: setattr(model.slotted, "scale", 3.0),
    "class": lambda model, patch, _: patch.setattr(Slotted, "shared", 3.0),
    "new attribute": lambda model, *_: setattr(model, "absent", 3.0),
    "computed name": lambda model, *_: setattr(model.settings, model.key, 3.0),
    "array": lambda model, *_: model.array.fill(3),
    "tensor's shape": lambda model, *_: setattr(model, "gain", torch.ones(1)),
    "submodule": lambda model, *_: model.add_module("layer", nn.Identity()),
    "hook": lambda model, *_: model.layer.register_forward_hook(lambda *_: None),
    "tensor's hook": lambda model, *_: model.layer.bias.register_hook(torch.neg),
    "frozen": lambda model, *_: model.layer.bias.requires_grad_(False),
    "environment": lambda model, patch, _: patch.setenv("A_NEW_VARIABLE", "1"),
    "log level": lambda model, patch, _: patch.setattr(logging.getLogger(__name__), "level", 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_guards_notice_a_change_to_what_was_read(change, monkeypatch):
    model, reweigh = reader()
    guards = Guards(captured(model).reachable)
    before = guards.observed()
    assert guards.replacements() == {}
    assert have_settled(before, guards.observed())
    CHANGES[change](model, monkeypatch, reweigh)
    assert guards.replacements() is None
    assert not have_settled(before, guards.observed())


def test_guards_let_pass_what_cannot_change_the_step():
    model = Net(lambda self, x: self.layer(x) * self.options.scale * self.gain)
    model.options, model.gain = Options(), torch.ones(4)
    guards, old = Guards(captured(model).reachable), model.gain
    model.options.scale = float("2")
    model.options.unread, model.options.never_named, model.gain = 1, 1, torch.zeros(4)
    model(sample()).backward()
    assert guards.replacements()[id(old)] is model.gain


def test_guards_notice_that_one_tensor_has_become_two():
    model = Net(lambda self, x: self.layer(x) * self.first + self.second)
    model.first = model.second = torch.ones(4)
    guards = Guards(captured(model).reachable)
    model.second = torch.zeros(4)
    assert guards.replacements() is None


@pytest.mark.thorough
def test_guards_of_a_transformer_last_through_steps_and_notice_its_config():
    model, batch = Language("llama"), tokens(4, 16)
    guards = Guards(captured(model, *batch).reachable)
    model(*batch).backward()
    assert guards.replacements() == {}
    model.model.config.num_hidden_layers = 1
    assert guards.replacements() is None
