"""Fleet tells each process its role in a job with parameter servers, as in Paddle."""

from oarlock.base.left_out import explaining as _explaining
from oarlock.compat.fleet.api import (
    barrier_worker,
    distributed_optimizer,
    init,
    init_server,
    init_worker,
    is_first_worker,
    is_server,
    is_worker,
    load_persistables,
    run_server,
    save_persistables,
    server_index,
    server_num,
    shrink,
    stop_worker,
    weigh_batch,
    worker_index,
    worker_num,
)
from oarlock.compat.fleet.strategy import DistributedStrategy
from oarlock.data.generators import MultiSlotDataGenerator, MultiSlotStringDataGenerator

__all__ = [
    "DistributedStrategy",
    "MultiSlotDataGenerator",
    "MultiSlotStringDataGenerator",
    "barrier_worker",
    "distributed_optimizer",
    "init",
    "init_server",
    "init_worker",
    "is_first_worker",
    "is_server",
    "is_worker",
    "load_persistables",
    "run_server",
    "save_persistables",
    "server_index",
    "server_num",
    "shrink",
    "stop_worker",
    "weigh_batch",
    "worker_index",
    "worker_num",
]

__getattr__ = _explaining(__name__, __all__)
