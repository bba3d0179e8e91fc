"""The ranks build their fused kernels, and use them only if all ranks have theirs."""

import functools
import logging

from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.graph.fusion.build import build_launchers
from oarlock.graph.fusion.library import NoKernelsError
from oarlock.graph.fusion.region import regions_in
from oarlock.graph.fusion.selection import Fusion
from oarlock.graph.program import Program

log = logging.getLogger("oarlock.to_static")


def load_kernels(local: Program, fusion: Fusion) -> None:
    """A kernel rounds otherwise than PyTorch, so replicas would drift apart if only some had it."""
    regions, launchers = regions_in(local), []
    obstacle = "FLAGS_fuse_operators is off" if fusion is Fusion.NONE else None
    try:
        launchers = build_launchers(regions, local.device_type)
    except NoKernelsError as error:
        obstacle = str(error)
    reports = all_gather_objects(world.member_transport(None), (obstacle, bool(regions)))
    obstacles = [f"On rank {rank}, {each}" for rank, (each, _) in enumerate(reports) if each]
    if not obstacles:
        for region, launcher in zip(regions, launchers, strict=True):
            region.launcher = launcher
    elif world.get_rank() == 0 and any(has_regions for _, has_regions in reports):
        _warn_once(obstacles[0])


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("to_static runs without fused kernels, which is slower. %s.", obstacle)
