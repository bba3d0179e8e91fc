"""This package puts `dist.prepare` under Lightning's Trainer and under Fabric."""

from oarlock.integrations.lightning.strategy import OarlockStrategy

__all__ = ["OarlockStrategy"]
