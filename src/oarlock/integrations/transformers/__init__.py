"""This package has a `Trainer` that takes the place of transformers' own.

A rank joins its job when it imports this package. `TrainingArguments` would otherwise start a
process group of Accelerate's choosing, before there is any trainer to prevent it.
"""

from oarlock.integrations.transformers import job
from oarlock.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]

if job.is_yet_to_join():
    job.join()
