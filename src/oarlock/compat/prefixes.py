"""Paddle names a model's files by one prefix, and a suffix for each kind."""

import os

from oarlock.base import durable
from oarlock.base.errors import ArgumentError

PARAMETERS, OPTIMIZER, MODEL = ".pdparams", ".pdopt", ".pdmodel"


def checked_prefix(model_path: str | os.PathLike[str]) -> str:
    """Return the prefix. The path of any one of the files stands for the prefix too."""
    if os.fspath(model_path).endswith(os.sep):
        raise ArgumentError(
            f"{model_path} is a folder, but the files need a name, as in {model_path}model."
        )
    path = durable.checked_path(model_path)
    return str(path.with_suffix("") if path.suffix in (PARAMETERS, OPTIMIZER, MODEL) else path)
