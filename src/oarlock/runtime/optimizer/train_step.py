"""A training step merges, unscales, checks and clips the gradients, and steps the optimizer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import NotFiniteError, UsageError
from oarlock.parallel.clip import clip_factor
from oarlock.planner.strategy import Strategy
from oarlock.runtime.optimizer.deferred_check import DeferredFiniteCheck
from oarlock.runtime.optimizer.gradient_shards import Gradients
from oarlock.runtime.optimizer.observed_step import ObservedStep
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.step.outcome import Check

_NOT_FINITE = (
    "{} not finite, so the weights and the optimizer's state are as they were. To skip such a "
    "batch and go on, catch oarlock.NotFiniteError around the step."
)


class LossScale:
    """float16 gradients underflow, so the loss is multiplied by this, and the gradients divided."""

    def __init__(self, strategy: Strategy) -> None:
        self._amp = strategy.amp
        self.scale = self._amp.init_loss_scaling
        #: This counts the good steps in a row or, below zero, the overflows.
        self._streak = 0

    def record(self, is_finite: bool) -> None:
        amp = self._amp
        self._streak = max(self._streak, 0) + 1 if is_finite else min(self._streak, 0) - 1
        if self._streak in (amp.incr_every_n_steps, -amp.decr_every_n_nan_or_inf):
            ratio, self._streak = amp.incr_ratio if is_finite else amp.decr_ratio, 0
            self.scale = (
                max(self.scale * ratio, 1.0) if amp.use_dynamic_loss_scaling else self.scale
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "streak": self._streak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale, self._streak = float(state["scale"]), int(state["streak"])


class TrainStep:
    """This decides after each backward pass whether the optimizer steps, and on what gradients."""

    def __init__(self, strategy: Strategy, state: ModelState, gradients: Gradients) -> None:
        merge, amp = strategy.gradient_merge, strategy.amp
        self.loss_scale = LossScale(strategy) if amp.enable and amp.dtype == "float16" else None
        self.grad_norm: Tensor | None = None
        self.merged = merge.k_steps if merge.enable else 1
        #: This counts the backward passes since the last update.
        self.passes = 0
        self._gradients = gradients
        self._share = 1 / self.merged if merge.avg else 1.0
        self._clip_norm, self._is_on_cpu = strategy.clip_norm, state.device.type == "cpu"
        self._observed, self._late = ObservedStep(state, gradients), DeferredFiniteCheck()
        #: This is the latest pass's gradient norm, if clipping or a GPU's check has needed it.
        self._norm = torch.zeros(())

    @property
    def loss_weight(self) -> float:
        return self._share * (self.loss_scale.scale if self.loss_scale else 1)

    def train(self, run: Callable[[Check], Any]) -> Any:
        """Take one training step. `run` is a forward and a backward pass."""
        gradients = self._gradients
        if self.passes:
            gradients.show_merged()
        else:
            gradients.clear(keeps_placeholders=True)
        try:
            returned = run(self._check)
            if self.passes:
                gradients.add_earlier()
            self.passes = (self.passes + 1) % self.merged
            if self.passes:
                gradients.merge()
            elif self._unscale_and_clip():
                self._update(run, returned)
            return returned
        finally:
            gradients.shards = {}
            if self.passes:
                gradients.hide_merged()
            gradients.leave_placeholders()

    def raise_late_error(self) -> None:
        if self._late.was_skipped():
            what = "This call has done nothing. The gradients of the one before were"
            raise NotFiniteError(_NOT_FINITE.format(what))

    def _check(self, shards: Mapping[str, Tensor], has_other_effects: bool) -> None:
        """Check that the gradients are finite.

        A GPU's verdict on the step before is read only now, when this step's work is queued and
        that one is sure to have finished.
        """
        self.raise_late_error()
        if self.loss_scale:
            return
        if self._clip_norm is None and self._is_on_cpu:
            self._check_finite(self._gradients.checksum(shards), shards, "The gradient of {} is")
            return
        self._norm = self._gradients.norm(shards)
        can_wait = not (self._is_on_cpu or has_other_effects) and self.merged == 1
        if can_wait and self._gradients.update.is_fused_adam:
            self._late.expect(self._norm)
        else:
            self._check_finite(self._norm, shards, "The gradient of {} is")

    def _check_finite(self, norm: Tensor, shards: Mapping[str, Tensor], what: str) -> None:
        if not math.isfinite(norm) and (key := self._gradients.first_not_finite(shards)):
            raise NotFiniteError(_NOT_FINITE.format(what.format(key)))

    def _unscale_and_clip(self) -> bool:
        """Unscale and clip the gradients. Return False if the scaled loss has overflowed."""
        gradients, norm = self._gradients, self._norm
        factor: Any = 1 / self.loss_scale.scale if self.loss_scale else 1.0
        if self.loss_scale:
            norm = self.grad_norm = gradients.norm(gradients.shards) * factor
            self.loss_scale.record(is_finite := math.isfinite(norm))
            if not is_finite:
                return False
        elif self.merged > 1:
            norm = gradients.norm(gradients.shards)
            self._check_finite(norm, gradients.shards, "The merged gradients of {} are dropped as")
        if self._clip_norm is not None:
            self.grad_norm, factor = norm, clip_factor(norm, self._clip_norm) * factor
        gradients.scale(factor)
        return True

    def _update(self, run: Callable[[Check], Any], returned: Any) -> None:
        gradients = self._gradients

        def run_again() -> Any:
            if self.loss_scale or self.merged > 1:
                raise UsageError(
                    "An optimizer that runs the model from within its step cannot be combined with "
                    "gradient_merge or with float16's loss scaling. Use pipeline.accumulate_steps, "
                    "and bfloat16."
                )
            returned = run(self._check)
            self._unscale_and_clip()
            gradients.show()
            return returned

        if gradients.update.is_observed:
            self._observed.step(returned, run_again)
        else:
            with self._late.skipping(gradients.update.optimizer):
                gradients.apply()
