"""This module arranges a job's ranks as `split` and `device_guard` require."""

from dataclasses import dataclass

import numpy as np

from oarlock.base.errors import ArgumentError
from oarlock.base.words import counted
from oarlock.comm import world
from oarlock.compat.executor.selection import Selection
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.metadata import Phase, static_meta
from oarlock.graph.program import InputRole, meta_of


@dataclass(frozen=True)
class RankLayout:
    #: The ranks are indexed by stage, replica and shard.
    ranks: np.ndarray
    #: This maps each number in `device_guard` to its stage.
    stages: dict[int, int]

    @staticmethod
    def of(selection: Selection, places: int) -> "RankLayout | None":
        """Return None if this rank runs the whole program: in a job of one rank, or if no weight is
        read.
        """
        parameters, size = selection.inputs(InputRole.PARAMETER), world.get_world_size()
        numbers = stage_numbers(selection.block)
        counts = {
            sharding[1] for x in selection.block.all_parameters() if (sharding := x.sharding)
        } - {1}
        if size == 1 or not parameters or not (counts or numbers[1:]):
            return None
        if len(counts) > 1:
            raise ArgumentError(f"Every split must have one num_partitions, not {sorted(counts)}.")
        if places > 1 or any(meta_of(each).message for each in selection.nodes):
            raise ArgumentError(
                "A program with split or stages is data parallel by itself, over the ranks left. "
                "Drop with_data_parallel and the transpiler, and feed all ranks the whole batch."
            )
        parts = max(counts, default=1)
        if size % (len(numbers) * parts):
            raise ArgumentError(
                f"The program has {counted(len(numbers), 'stage')} of {counted(parts, 'shard')}, "
                f"so it needs a multiple of {len(numbers) * parts} ranks, not {size}."
            )
        ranks = np.arange(size).reshape(len(numbers), -1, parts)
        return RankLayout(ranks, {number: stage for stage, number in enumerate(numbers)})


def stage_numbers(block: Block) -> list[int]:
    forward = (each for each in block.body.graph.nodes if static_meta(each).phase is Phase.FORWARD)
    return sorted({stage for x in forward if (stage := static_meta(x).stage) is not None}) or [0]
