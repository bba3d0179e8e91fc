"""When the optimizer steps, and by how much: gradient merging, loss scaling and clipping."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from oarlock.planner.strategy import Strategy
from oarlock.runtime.gradients import Gradients


class LossScale:
    """float16 gradients underflow, so the loss is multiplied by this, and the gradients divided."""

    def __init__(self, strategy: Strategy) -> None:
        self._amp = strategy.amp
        self.scale = self._amp.init_loss_scaling
        #: The good steps in a row or, below zero, the overflows.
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


class Schedule:
    def __init__(self, strategy: Strategy) -> None:
        merge, amp = strategy.gradient_merge, strategy.amp
        self.loss_scale = LossScale(strategy) if amp.enable and amp.dtype == "float16" else None
        self.grad_norm: Tensor | None = None
        #: The backward passes since the last update.
        self.passes = 0
        self._merged = merge.k_steps if merge.enable else 1
        self._share = 1 / self._merged if merge.avg else 1.0
        self._clip_norm = strategy.clip_norm

    @property
    def loss_weight(self) -> float:
        return self._share * (self.loss_scale.scale if self.loss_scale else 1)

    def after_backward(self, gradients: Gradients) -> None:
        self.passes = (self.passes + 1) % self._merged
        if self.passes:
            return
        if self.loss_scale is None and self._clip_norm is None:
            gradients.apply(1)
            return
        unscale = 1 / self.loss_scale.scale if self.loss_scale else 1.0
        norm = self.grad_norm = gradients.norm() * unscale
        if self.loss_scale:
            self.loss_scale.record(is_finite := bool(norm.isfinite()))
            if not is_finite:
                gradients.drop()
                return
        factor: Any = unscale
        if self._clip_norm is not None:
            factor = (self._clip_norm / (norm + 1e-6)).clamp(max=1.0) * unscale
        gradients.apply(float(factor) if norm.is_cpu else factor)  # a GPU would have to wait
