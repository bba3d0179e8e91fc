"""This module decides which calls of a model to watch, and gives each the rank's stream.

Watching slows every operator down a little. A model whose code names no random function but
dropout, and which has made no shared draw, is therefore watched only now and then.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.base._torch import in_backward, uncompiled
from oarlock.parallel import _torch
from oarlock.parallel.rng.classifier import DrawClassifier, ModelFacts
from oarlock.parallel.rng.functions import names_random_function
from oarlock.parallel.rng.loop_draws import LOOP
from oarlock.parallel.rng.sizes import BatchSizes, ModelSizes
from oarlock.parallel.rng.streams import NOW, RankStream

_FIRST_CALLS = 3
_INTERVAL = 50


class ModelDraws:
    """This class holds what a wrapper has learnt about its model's draws."""

    def __init__(self, model: nn.Module, position: int) -> None:
        self.model, self.position = model, position
        self.calls = 0
        self.has_per_sample_draws = False
        self.facts = ModelFacts()
        self._inspect()
        for each in (x for layer in model.modules() for x in vars(layer).values()):
            if isinstance(each, Tensor):
                self.facts.independent[id(each)] = each
        LOOP.add_model(self, position)

    def should_watch(self, is_compiling: bool) -> bool:
        """Count a call, and return whether to watch it."""
        if in_backward():
            return bool(self.facts.shared) or self._may_share
        if not (self.model.training or torch.is_grad_enabled()):
            return bool(self.facts.shared) or (self._may_share and not self._has_fast_path)
        is_due = self.calls < _FIRST_CALLS or self.calls % _INTERVAL == 0
        self.calls += torch.is_grad_enabled()
        if is_due:
            self._inspect()
        is_due &= not (is_compiling or self.is_compiled)
        return is_due or self._may_share or bool(self.facts.shared)

    def _inspect(self) -> None:
        layers = list(self.model.modules())
        self.sizes = ModelSizes(self.model)
        self.is_compiled = any(map(_torch.is_compiled, layers))
        self._may_share = any(map(names_random_function, layers))
        # In inference, that layer computes its padding differently if it is watched.
        self._has_fast_path = nn.TransformerEncoder in map(type, layers)
        self.facts.independent.update({id(each): each for each in self.model.buffers()})


class ModelStream(RankStream):
    """This stream serves one call of a model, and leaves shared draws to the script's generator."""

    def __init__(self, known: ModelDraws, inputs: Sequence[Any]) -> None:
        super().__init__(known.position)
        self._known, self._inputs = known, inputs
        self._classifier: DrawClassifier | None = None
        self._is_from_loop = False

    def __enter__(self) -> None:
        uncompiled(self._enter_model)(torch.compiler.is_compiling())

    def _enter_model(self, is_compiling: bool) -> None:
        known = self._known
        self._is_from_loop = not (in_backward() or isinstance(NOW.stream, ModelStream))
        if self._is_from_loop:
            LOOP.before_model(self._inputs, known.sizes.sample_dims)
        is_watched = known.should_watch(is_compiling)
        self._enter()
        if is_watched and self._outside:  # Otherwise it is inside another wrapper, which watches.
            sizes = BatchSizes(known.sizes, self._inputs, LOOP.count_of(self._inputs))
            is_compiled = is_compiling or known.is_compiled
            self._classifier = DrawClassifier(known.facts, self, sizes, is_compiled)
            self._classifier.start()

    def _exit(self) -> None:
        known = self._known
        try:
            if self._classifier:
                self._classifier.finish()
        finally:
            super()._exit()
            if self._is_from_loop:
                LOOP.after_model(self._inputs, known.sizes.sample_dims)
        if self._is_from_loop and torch.is_grad_enabled():
            known.facts.has_drawn_unwatched = self.has_drawn and not self._classifier
        if self.has_drawn and not known.has_per_sample_draws:
            known.has_per_sample_draws, known.calls = True, 0
