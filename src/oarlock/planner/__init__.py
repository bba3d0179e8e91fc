"""The planner chooses how to spread a training step over a cluster.

`search` lists parallel configs and chooses one, `lowering` turns a config into a sharded program,
and `cost` predicts that program's time and memory. `offline` supplies the model when there is no
running job, and `report` presents the result.
"""

from oarlock.planner.offline.study import plan
from oarlock.planner.plans import Plan

__all__ = ["Plan", "plan"]
