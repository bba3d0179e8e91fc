"""Chooses how to spread a step over a cluster."""

from oarlock.planner.offline.study import plan
from oarlock.planner.plans import Plan

__all__ = ["Plan", "plan"]
