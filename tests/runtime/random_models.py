"""This module writes small random models and losses as Python text, each from a seed.

A model grows by one statement at a time: a template is drawn, its blanks are filled, and it stays
if PyTorch runs it, forward and backward, in one process. So no template says when it applies.
"""

import contextlib
import functools
import linecache
import random
import re
import warnings
from dataclasses import dataclass

import random_templates as templates
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from oarlock.distributed import Partial, Replicate, Shard

VOCABULARY, FEATURES = 11, 5

_SKELETON = """\
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {members}

    def forward(self, ids, features, mask):
        {statements}
        return {{{outputs}}}


def loss(outputs, labels):
    {losses}
"""
#: Batch sizes and lengths. The first two differ in the one, and the first and last in the other.
_PROBES = (7, 11), (1, 11), (7, 2)
_BY_HAND = (7, 5), (4, 6), (8, 4), (2, 7)


@dataclass(frozen=True)
class Script:
    text: str
    #: The batch size and the length of each step.
    sizes: tuple[tuple[int, int], ...]

    def load(self, place=lambda tensor, _: tensor.clone()):
        """The model and the loss. The model calls `place` where an annotation may go."""
        name = f"<random model {hash(self.text):x}>"
        linecache.cache[name] = len(self.text), None, self.text.splitlines(True), name
        scope = {"torch": torch, "nn": nn, "F": F, "checkpoint": checkpoint, "place": place}
        scope |= {each.__name__: each for each in (Partial, Replicate, Shard)}
        exec(compile(self.text, name, "exec"), scope)
        torch.manual_seed(0)
        return scope["Model"]().double(), scope["loss"]

    def batches(self):
        return [batch_of(*each, seed) for seed, each in enumerate(self.sizes)]


def script_of(*statements):
    """A model by hand: these follow `v0 = self.linear(features)`, and give `v1`."""
    members = [
        f"self.linear = nn.Linear({FEATURES}, 6)",
        "self.scale = nn.Parameter(torch.ones(6))",
    ]
    lines = ["v0 = self.linear(features)", *statements]
    return Script(_text(members, lines, ["v1"], ["v1.sin().mean()"], "outputs"), _BY_HAND)


@functools.cache
def batch_of(samples, length, seed=0):
    """The model's arguments and the labels. Samples are padded, each by another amount."""
    chance = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (samples, length), generator=chance)
    features = torch.randn(samples, length, FEATURES, generator=chance, dtype=torch.float64)
    mask = torch.arange(length) < torch.randint(2, length + 1, (samples, 1), generator=chance)
    return ids, features, mask, (ids % 2).masked_fill(~mask, -100)


def optimizer_for(model):
    """Its decay tells a gradient of zero from none."""
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.1)


def generate(seed, layers=3, is_separable=False, is_capturable=True, annotations=0):
    """With `is_separable`, the samples' gradients add up, as micro-batches need."""
    chance = random.Random(seed)
    usual = [templates.VIEWS, templates.ARITHMETIC, templates.WRITES] * 2
    usual += [templates.REDUCTIONS, templates.MASKS, templates.STATE, templates.WRITES]
    usual += [templates.ACROSS_SAMPLES] * (not is_separable)
    with warnings.catch_warnings(action="error"), torch.random.fork_rng([]):
        while True:
            kinds = [templates.LAYERS] * layers + chance.choices(usual, k=chance.randint(8, 16))
            kinds += [templates.PLACES] * annotations
            kinds += [templates.READING_DATA] * 2 * (not is_capturable)
            text = _Writer(chance, is_separable, is_capturable).write(
                chance.sample(kinds, len(kinds))
            )
            with contextlib.suppress(*_UNFIT):
                if _is_well_conditioned(script := Script(text, _sizes(chance))):
                    return script


def _sizes(chance):
    """The second step is captured with symbols, and the later ones show whether it holds."""
    samples = [*chance.sample([4, 5, 7, 8, 10], 3), chance.choice([1, 2, 3, 6, 11])]
    return tuple(zip(samples, chance.sample(range(2, 10), 4), strict=True))


_UNFIT = RuntimeError, IndexError, ValueError, TypeError, Warning


def _is_well_conditioned(script):
    """Whether rounding stays small over the steps: a tie, say, may break either way."""
    ends = []
    for noise in (0, 1e-13):
        model, loss = script.load()
        optimizer = optimizer_for(model)
        for each in model.parameters():
            each.data *= 1 + noise * torch.randn_like(each)
        for *inputs, labels in script.batches():
            optimizer.zero_grad()
            loss(model(*inputs), labels)[0].backward()
            optimizer.step()
        ends.append(torch.cat([x.flatten() for x in model.state_dict().values()]))
    return torch.allclose(*ends, rtol=1e-11, atol=1e-11)


class _Writer:
    def __init__(self, chance, is_separable, is_capturable):
        self.chance, self.is_separable, self._is_capturable = chance, is_separable, is_capturable
        self.width = chance.choice([5, 6, 8])
        padding = chance.choice([None, 3])
        self.members = [
            f"self.embedding = nn.Embedding({VOCABULARY}, {self.width}, {padding})",
            f"self.projection = nn.Linear({FEATURES}, {self.width})",
        ]
        self._statements = ["v0 = self.embedding(ids)", "v1 = self.projection(features)"]
        self._statements.append("v2 = mask.unsqueeze(-1).double()")
        #: For each value: each of its dims' sizes at all probes, and the values in its memory.
        self.dims, self.aliases = self._probed(self.members, self._statements, ["v0", "v1", "v2"])
        #: The values that nothing has read since they were made or written to.
        self.unread = ["v0", "v1"]
        self._terms, self._overlapping = [], set()

    def write(self, kinds):
        for kind in kinds:
            self._retry(self._add_statement, kind)
        losses = templates.LOSSES + templates.LOSSES_ACROSS_SAMPLES * (not self.is_separable)
        for name in self.unread:
            self._retry(functools.partial(self._add_term, name), losses)
        metrics = self.chance.choice(["{}", "outputs"])
        return _text(
            self.members, self._statements, self._outputs(self._terms), self._terms, metrics
        )

    def _retry(self, add, kind):
        """A template gets several tries, or those that seldom apply would hardly occur."""
        for _ in range(10):
            template = self.chance.choice(re.findall(".+", re.sub("\n +", " ", kind)))
            for _ in range(4):
                with contextlib.suppress(*_UNFIT):
                    return add(re.sub("<(.*?)>", self._choice, template))
        return None

    def _choice(self, match):
        return self.chance.choice(match[1].split("|"))

    def _add_statement(self, template):
        blanks = _Blanks(self, template)
        members, _, statements = template.format_map(blanks).rpartition(" :: ")
        members = self.members + members.split("; ") * bool(members)
        lines = self._statements + statements.split("; ")
        made = [blanks["v"]] if "v" in blanks else []
        if self._is_capturable and not made and blanks["x"] in self._overlapping:
            raise ValueError("Only the eager way writes through a view that repeats elements.")
        dims, aliases = self._probed(members, lines, [*self.dims, *made])
        if self.is_separable and made and not _keeps_samples(dims[blanks["x"]], dims[made[0]]):
            raise ValueError("It mixes samples.")
        self.members, self._statements, self.dims, self.aliases = members, lines, dims, aliases
        may_overlap = blanks["x"] in self._overlapping or re.search("expand|unfold", statements)
        self._overlapping.update(x for x in made if may_overlap and x in aliases[blanks["x"]])
        fresh = made or aliases[blanks["x"]]
        unread = (each for each in self.unread if each not in _values_in(statements))
        self.unread = [*dict.fromkeys([*unread, *fresh])]

    def _add_term(self, name, template):
        terms = [*self._terms, template.format_map(_Blanks(self, template, name))]
        if "mask" in terms[-1]:
            raise ValueError("A loss has no such argument.")
        self._probed(self.members, self._statements, self._outputs(terms), terms)
        self._terms = terms

    def _outputs(self, terms):
        return [*dict.fromkeys([*self.unread, *_values_in(" ".join(terms))])]

    def _probed(self, members, statements, outputs, terms=()):
        terms = terms or [f"{each}.sum()" for each in outputs]
        model, loss = Script(_text(members, statements, outputs, terms, "{}"), ()).load()
        shapes = []
        for *inputs, labels in (batch_of(*each) for each in _PROBES):
            values = model(*inputs)
            (total := loss(values, labels)[0]).requires_grad and total.backward()
            is_tame = (0 < x.numel() < 9999 and x.abs().max() < 50 for x in values.values())
            if not (all(is_tame) and total.isfinite()):
                raise ValueError("A value is empty or too large.")
            if any(each.dtype is not torch.float64 for each in values.values()):
                raise ValueError("A value would round too much.")
            shapes.append([each.shape for each in values.values()])
        dims = {x: [*zip(*each, strict=True)] for x, *each in zip(outputs, *shapes, strict=True)}
        memory = {name: each.untyped_storage() for name, each in values.items()}
        return dims, {x: [y for y in outputs if memory[y] is memory[x]] for x in outputs}


def _text(members, statements, outputs, terms, metrics):
    losses = [f'{each} = outputs["{each}"]' for each in outputs]
    losses += ["total = 0", *(f"total = total + {each}" for each in terms)]
    return _SKELETON.format(
        members="\n        ".join(members),
        statements="\n        ".join(statements),
        outputs=", ".join(f'"{each}": {each}' for each in outputs),
        losses="\n    ".join([*losses, f"return total, {metrics}"]),
    )


def _values_in(text):
    return re.findall(r"\bv\d+\b", text)


def _has_samples(dim):
    return dim[0] != dim[1]


def _keeps_samples(before, after):
    return sum(map(_has_samples, after)) == sum(map(_has_samples, before))


class _Blanks(dict):
    """Draws each blank of a template when it is first needed. IndexError if nothing fits."""

    def __init__(self, writer, template, subject=None):
        self._writer, self._pick = writer, writer.chance.choice
        names = [*writer.dims, *writer.unread * 4]
        if "{v}" not in template:  # a write, which is hardest where memory is shared
            names += [name for name, each in writer.aliases.items() if each[1:]] * 6
        names = [subject] if subject else names
        if "{sequence}" in template:
            leading = [*zip(*_PROBES, strict=True)]
            names = [each for each in names if writer.dims[each][:-1] == leading]
        self["x"] = self["sequence"] = self._pick(names)
        self._dims = writer.dims[self["x"]]

    def __missing__(self, blank):
        self[blank] = getattr(self, f"_{blank}")()
        return self[blank]

    def _v(self):
        """The new value."""
        return f"v{len(self._writer.dims)}"

    def _own(self):
        """The new member."""
        return f"self.m{len(self._writer.members)}"

    def _y(self):
        """Any value."""
        return self._pick([*self._writer.dims])

    def _z(self):
        """A value that broadcasts to `x`."""
        return self._value(
            lambda dims: (
                len(dims) <= len(self._dims)
                and all(
                    a in (b, (1, 1, 1)) for a, b in zip(dims[::-1], self._dims[::-1], strict=False)
                )
            )
        )

    def _twin(self):
        """A value of the same shape."""
        return self._value(lambda dims: dims == self._dims)

    def _value(self, fits):
        others = [x for x, dims in self._writer.dims.items() if fits(dims) and x != self["x"]]
        # Dims of one size that were flattened from others may hold their samples in other orders.
        is_flattened = any(_has_samples(each) and each[1] > 1 for each in self._dims)
        others *= not (self._writer.is_separable and is_flattened)
        return self._pick(others or [self["x"]])

    def _mask(self):
        """One that broadcasts to `x`."""
        if self._dims[:2] == [*zip(*_PROBES, strict=True)] and self._pick([True, False]):
            return f"mask[:, :{', None' * (len(self._dims) - 2)}]"
        return f"({self._z()} > {self._c()})"

    def _a(self):
        """Any dim of `x`."""
        return self._pick(range(len(self._dims)))

    def _b(self):
        """Another."""
        return self._pick([each for each in range(len(self._dims)) if each != self["a"]])

    def _after(self):
        """The number of dims after `a`."""
        return len(self._dims) - 1 - self["a"]

    def _d(self):
        """A dim to work along."""
        return self._pick(self._workable())

    def _e(self):
        """Another."""
        return self._pick([each for each in self._workable() if each != self["d"]])

    def _workable(self):
        is_barred = _has_samples if self._writer.is_separable else lambda _: False
        return [index for index, dim in enumerate(self._dims) if not is_barred(dim)]

    def _before(self):
        """The indices that precede the one for `d`."""
        return ":, " * self["d"]

    def _n(self):
        """The last size of `x`, if it is fixed."""
        return self._pick([self._dims[-1][0]] * (len({*self._dims[-1]}) == 1))

    def _k(self):
        """A new size."""
        return self._pick([2, 3, 4, 5, 6, 7, 8, 12])

    def _width(self):
        """That of the embedding."""
        return self._writer.width

    def _c(self):
        """A number that no value is likely to equal."""
        return round(self._writer.chance.uniform(-0.9, 0.9), 3)
