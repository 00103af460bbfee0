"""Dropout, from a hash of seed, matrix, query and key.

So any shape or orientation of tile draws the same bits, as does the `pytorch` backend, and nothing is stored.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import offset_of
from pullback.device_lib.random import open_stream, random_words
from pullback.ops.attention.common.block_info import TileCoord, along_queries, positions_of
from pullback.ops.attention.common.params import Dropout, Problem


@triton.jit
def dropout_rng(problem: Problem, index: tl.tuple) -> tl.tuple:
    if problem.dropout is None:
        return ()
    else:
        return open_stream(problem.dropout.seed, offset_of(index, problem.rngs))


@triton.jit
def dropout_gain(dropout: Dropout | None) -> tl.tensor:
    return 1.0 if dropout is None else dropout.gain


@triton.jit
def drop_at(tile: tl.tensor, dropout: Dropout, rng: tl.tuple, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    threshold = tl.cast(dropout.threshold, tl.uint32) * 2
    return tl.where(random_words(rng, queries, keys) >= threshold, tile, 0.0)


@triton.jit
def drop(
    tile: tl.tensor, problem: Problem, coord: TileCoord, rng: tl.tuple, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Zero the dropped entries. The gain on the others is left to the caller, who can apply it once at the end."""
    if problem.dropout is not None:
        queries, keys = positions_of(problem, coord, CONFIG, BY_KEY)
        tile = drop_at(tile, problem.dropout, [along_queries(part, BY_KEY) for part in rng], queries, keys)
    return tile
