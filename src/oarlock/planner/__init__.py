"""Chooses how to shard a step."""

from oarlock.planner.plan import Plan

__all__ = ["Plan"]
