"""A checkpoint keeps the state of each rank's global random generators."""

import base64
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    _, words, gaussian = random.getstate()
    # A loader's thread holds the lock while it has seeded the generator.
    with np.random.get_bit_generator().lock:  # type: ignore[attr-defined]
        _, keys, *rest = np.random.get_state()
    states = {
        "torch": _text(torch.get_rng_state().numpy()),
        "python": [_text(np.array(words, "<u4")), gaussian],
        "numpy": [_text(np.array(keys, "<u4")), *rest],
    }
    if torch.cuda.is_initialized():
        states["cuda"] = _text(torch.cuda.get_rng_state().numpy())
    return states


def restore(
    saved: Sequence[dict[str, Any]], position: int, compared: Sequence[dict[str, Any]]
) -> None:
    """Restore this rank's generators.

    A rank that the saving job lacked takes only the generators that are equal on all ranks in
    `compared`. With a copy of any other, it would repeat another rank's dropout and augmentation.
    """
    if position < len(saved):
        states = saved[position]
    else:
        first = saved[0] if saved else {}
        states = {
            name: state
            for name, state in first.items()
            if all(each.get(name) == compared[0].get(name) for each in compared)
        }
    if "torch" in states:
        torch.set_rng_state(torch.from_numpy(_array(states["torch"], "u1")))
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(_array(states["cuda"], "u1")))
    if "python" in states:
        words, gaussian = states["python"]
        random.setstate((3, tuple(_array(words, "<u4").tolist()), gaussian))
    if "numpy" in states:
        keys, at, has_gaussian, gaussian = states["numpy"]
        np.random.set_state(("MT19937", _array(keys, "<u4"), at, has_gaussian, gaussian))


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).copy()
