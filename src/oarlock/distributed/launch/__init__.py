"""`python -m oarlock.distributed.launch` is `oarlock run` under Paddle's name."""

import sys

__all__ = ["launch"]


def launch() -> None:
    """Do what `oarlock run` does, with the arguments in `sys.argv`, and exit."""
    from oarlock.cli.run import run  # late: every rank imports this module, at every start

    run.main(sys.argv[1:])
