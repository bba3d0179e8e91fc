"""This module stands in for `paddle.static.nn`."""

from oarlock.compat.layers.control import case, cond, switch_case, while_loop
from oarlock.compat.layers.neural import batch_norm, conv2d, layer_norm
from oarlock.compat.layers.neural import embedding_v2 as embedding
from oarlock.compat.layers.neural import static_fc as fc
from oarlock.compat.layers.sequences import sequence_conv, sequence_pool
from oarlock.compat.layers.tables import sparse_embedding

__all__ = [
    "batch_norm",
    "case",
    "cond",
    "conv2d",
    "embedding",
    "fc",
    "layer_norm",
    "sequence_conv",
    "sequence_pool",
    "sparse_embedding",
    "switch_case",
    "while_loop",
]
