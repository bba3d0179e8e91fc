"""`Cluster`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    #: "cpu" or "cuda".
    kind: str
    #: A second, in large matrix products of float32, and of 16-bit floats.
    flops: float
    half_flops: float
    #: Bytes read and written a second, by an elementwise operator.
    bandwidth: float
    #: The seconds that the smallest operator takes.
    overhead: float


@dataclass(frozen=True)
class Link:
    #: The seconds that the smallest collective takes.
    latency: float
    #: Bytes a second that one rank sends while it receives as many.
    bandwidth: float
    #: Whether a collective runs beside the computing, and not instead of it.
    overlaps: bool


@dataclass(frozen=True)
class Cluster:
    """Ranks that are all alike, and as slow as the slowest."""

    ranks: int
    device: Device
    link: Link
