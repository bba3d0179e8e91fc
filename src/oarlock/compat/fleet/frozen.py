"""This check finds frozen parameters that differ between trainers.

Servers share only the parameters of distributed optimizers, and `fleet` is never given the model.
So a hook notes the frozen parameters of the modules that run before the first step.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from oarlock.base._torch import uncompiled
from oarlock.base.errors import UsageError
from oarlock.sparse.servers.connection import Servers


class FrozenParameterCheck:
    def __init__(self) -> None:
        self._seen: dict[Tensor, str] = {}
        #: These are their norms at the first step, under labels that all trainers give them.
        self._norms = defaultdict[str, list[float]](list)
        self._hook = register_module_forward_pre_hook(lambda *given: uncompiled(self._note)(*given))

    def stop_watching(self) -> None:
        self._hook.remove()
        for parameter, label in self._seen.items():
            self._norms[label].append(float(parameter.detach().float().norm()))
        self._seen.clear()

    def compare(self, servers: Servers) -> None:
        """Raise if two trainers have one label, but no equal norm under it. All must call this."""
        call = servers.call("the comparison of frozen parameters")
        found = servers.one(0, "gather", call, dict(self._norms), True)
        for (first, ours), (second, theirs) in itertools.combinations(found.items(), 2):
            for label in sorted(ours.keys() & theirs.keys()):
                pairs = itertools.product(ours[label], theirs[label])
                if not any(math.isclose(x, y, rel_tol=1e-5) for x, y in pairs):
                    raise UsageError(
                        f"Trainers {first} and {second} have different values in the frozen "
                        f"parameter {label}. Give it to the distributed optimizer too, or seed or "
                        "load it alike on every trainer."
                    )

    def _note(self, module: nn.Module, _: Any) -> None:
        for name, each in module.named_parameters(recurse=False):
            if not each.requires_grad:
                self._seen[each] = f"{type(module).__name__}.{name} of shape {list(each.shape)}"
