"""`paddle.static.nn`."""

from oarlock.layers.control import case, cond, switch_case, while_loop
from oarlock.layers.neural import (
    batch_norm,
    conv2d,
    layer_norm,
)
from oarlock.layers.neural import embedding_v2 as embedding
from oarlock.layers.neural import static_fc as fc
from oarlock.layers.sequences import sequence_conv, sequence_pool
from oarlock.layers.tables import sparse_embedding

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
