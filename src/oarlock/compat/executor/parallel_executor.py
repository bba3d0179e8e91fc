"""This module has `ParallelExecutor`, Paddle's older interface to data parallelism."""

from typing import Any

from oarlock.base.places import cpu_places, cuda_places
from oarlock.compat.executor.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy
from oarlock.compat.executor.executor import Executor
from oarlock.compat.graph.building import CURRENT
from oarlock.compat.graph.program import StaticProgram
from oarlock.compat.graph.scope import Scope, global_scope


class ParallelExecutor:
    """This executor runs one program `with_data_parallel`, on all GPUs or on `CPU_NUM` CPUs."""

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: StaticProgram | None = None,
        share_vars_from: "ParallelExecutor | None" = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        places = cuda_places() if use_cuda else cpu_places()
        compiled = CompiledProgram(main_program or CURRENT.main)
        self._program = compiled.with_data_parallel(loss_name, build_strategy, places=places)
        self._executor, self.device_count = Executor(places[0]), len(places)
        self._scope: Scope = scope or (
            share_vars_from._scope if share_vars_from else global_scope()
        )

    def run(
        self, fetch_list: Any, feed: Any = None, feed_dict: Any = None, return_numpy: bool = True
    ) -> list[Any]:
        """Run the program once, and return the fetches. `feed_dict` is `feed`'s old name."""
        feed = feed_dict if feed is None else feed
        options = {"scope": self._scope, "return_numpy": return_numpy}
        return self._executor.run(self._program, feed, fetch_list, **options)  # type: ignore[arg-type]

    def drop_local_exe_scopes(self) -> None:
        """Do nothing.

        There are no local scopes, since a run frees each value after its last use.
        """
