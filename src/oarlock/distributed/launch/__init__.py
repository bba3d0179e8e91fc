"""`python -m oarlock.distributed.launch`: `oarlock run` under Paddle's name."""

from oarlock.cli.run import launch

__all__ = ["launch"]
