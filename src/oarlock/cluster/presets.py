"""Presets give the data sheets of common devices, and the share of those that kernels reach."""

import re
from typing import NamedTuple

from oarlock.base.errors import unknown_name


class Efficiency(NamedTuple):
    """These are the shares of a data sheet's rates that are reached. They were fitted to runs."""

    #: A large matmul, and fused attention, reach these shares of the peak FLOP/s.
    matmuls: float
    attention: float
    #: An elementwise operator reaches this share of the memory's bandwidth.
    memory: float
    #: This share of the communication of activations within a stage overlaps with matmuls.
    hidden: float


class Preset(NamedTuple):
    type: str
    #: The units are GiB, dense GFLOP/s in float32 and in 16 bits, and GB/s.
    memory: float
    sp_gflops: float
    hp_gflops: float
    memory_bandwidth: float
    #: One device sends this many GB/s inside its usual machine, and to the network.
    intra: float
    inter: float
    efficiency: Efficiency


_AMPERE = Efficiency(matmuls=0.80, attention=0.32, memory=0.70, hidden=0.1)
_HOPPER = Efficiency(matmuls=0.68, attention=0.18, memory=0.70, hidden=0.9)

#: If two presets have the same chip, the chip's name alone means the first.
PRESETS = {
    "A100-80GB": Preset("GPU", 80, 19_500, 312_000, 2039, 300, 25, _AMPERE),
    "A100-40GB": Preset("GPU", 40, 19_500, 312_000, 1555, 300, 25, _AMPERE),
    "H100-80GB": Preset("GPU", 80, 67_000, 989_000, 3350, 450, 50, _HOPPER),
    "H200-141GB": Preset("GPU", 140, 67_000, 989_000, 4800, 450, 50, _HOPPER),
    "B200-180GB": Preset("GPU", 179, 75_000, 2_250_000, 7700, 900, 50, _HOPPER),
    "V100-32GB": Preset("GPU", 32, 15_700, 125_000, 900, 150, 6.25, _AMPERE),
    "V100-16GB": Preset("GPU", 16, 15_700, 125_000, 900, 150, 6.25, _AMPERE),
    "L40S-48GB": Preset("GPU", 45, 91_600, 362_000, 864, 32, 6.25, _HOPPER),
    "L4-24GB": Preset("GPU", 22.5, 30_300, 121_000, 300, 32, 1.5, _HOPPER),
    "A10-24GB": Preset("GPU", 22.5, 31_200, 125_000, 600, 32, 1.5, _HOPPER),
    "T4-16GB": Preset("GPU", 15, 8_100, 65_000, 320, 16, 1.5, _HOPPER),
    "RTX4090-24GB": Preset("GPU", 24, 82_600, 165_000, 1008, 32, 1.25, _AMPERE),
    # This is one core. `oarlock cluster probe` gives the real figures.
    "CPU": Preset("CPU", 8, 80, 80, 12, 6, 1.25, _AMPERE),
}


def full_name(name: str) -> str:
    """Return the name of the preset that `name` stands for.

    >>> full_name("h100"), full_name("a100-40gb")
    ('H100-80GB', 'A100-40GB')
    """
    for known in PRESETS:
        if name.strip().upper() in (known, known.partition("-")[0]):
            return known
    raise unknown_name("device", name, PRESETS)


def preset_for(model: str, memory: float) -> Preset | None:
    """Return the preset for a model as its driver names it, such as "NVIDIA A100-SXM4-40GB"."""
    alike = [each for name, each in PRESETS.items() if name.partition("-")[0] in _words(model)]
    return min(alike, key=lambda each: memory and abs(each.memory - memory), default=None)


def lacks_bfloat16(model: str) -> bool:
    return not {"V100", "T4"}.isdisjoint(_words(model))


def _words(model: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", model.upper().replace("RTX ", "RTX"))
