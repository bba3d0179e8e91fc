"""This module stands in for `paddle.fluid.install_check`."""

from oarlock.testing.self_check import check_installation as run_check

__all__ = ["run_check"]
