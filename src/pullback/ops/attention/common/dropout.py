"""Dropout, from a hash of seed, matrix, query and key.

So any shape or orientation of tile draws the same bits, as does the `pytorch` backend, and nothing is stored.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import offset_of
from pullback.device_lib.random import open_stream, random_words
from pullback.ops.attention.common.block_info import TileCoord, along_queries, positions_of
from pullback.ops.attention.common.params import Params


@triton.jit
def dropout_stream(params: Params, index: tl.tuple) -> tl.tuple:
    if params.dropout is None:
        return ()
    else:
        return open_stream(params.dropout.seed, offset_of(index, params.streams))


@triton.jit
def dropout_gain(params: Params) -> tl.tensor:
    return 1.0 if params.dropout is None else params.dropout.gain


@triton.jit
def drop(
    tile: tl.tensor, params: Params, coord: TileCoord, stream: tl.tuple, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Zero the dropped entries. The gain on the others is left to the caller, who can apply it once at the end."""
    if params.dropout is not None:
        queries, keys = positions_of(params, coord, CONFIG, BY_KEY)
        threshold = tl.cast(params.dropout.threshold, tl.uint32) * 2
        words = random_words([along_queries(part, BY_KEY) for part in stream], queries, keys)
        tile = tl.where(words >= threshold, tile, 0.0)
    return tile
