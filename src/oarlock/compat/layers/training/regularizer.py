"""Weight decay is a term that is added to the gradient."""

from dataclasses import dataclass

from torch import Tensor

from oarlock.compat.graph.record import apply
from oarlock.compat.graph.state import type_of
from oarlock.compat.graph.variable import Value

__all__ = ["L1Decay", "L1DecayRegularizer", "L2Decay", "L2DecayRegularizer"]


@dataclass(frozen=True)
class L2Decay:
    """This decay computes `gradient += coefficient * parameter`."""

    regularization_coeff: float = 0.0


@dataclass(frozen=True)
class L1Decay:
    """This decay computes `gradient += coefficient * sign(parameter)`."""

    regularization_coeff: float = 0.0

    def added_to(self, gradients: list[Value], parameters: list[Value]) -> Value:
        """Return the gradients, each with its parameter's penalty added."""
        arguments = {"gradients": gradients, "parameters": parameters}
        return apply(
            l1_decay, [*map(type_of, gradients)], by=self.regularization_coeff, **arguments
        )


def l1_decay(gradients: list[Tensor], parameters: list[Tensor], by: float) -> list[Tensor]:
    return [
        x.detach().sign().mul_(by).add_(dx) for x, dx in zip(parameters, gradients, strict=True)
    ]


L1DecayRegularizer, L2DecayRegularizer = L1Decay, L2Decay
