"""`python -m oarlock.distributed.launch`: `oarlock run` under Paddle's name."""

import sys

__all__ = ["launch"]


def launch() -> None:
    """Does what `oarlock run` does, with the arguments in `sys.argv`, and exits."""
    from oarlock.cli.run import run  # late: every rank imports this module, at every start

    run.main(sys.argv[1:])
