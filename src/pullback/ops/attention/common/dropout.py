"""Dropout, from a hash of seed, matrix, query and key.

So any shape or orientation of tile draws the same bits, as does the `pytorch` backend, and nothing is stored.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import offset_of
from pullback.device_lib.random import open_stream, random_words
from pullback.ops.attention.common.block_info import TileCoord, along_queries, positions_of
from pullback.ops.attention.common.params import Problem


@triton.jit
def dropout_rng(problem: Problem, index: tl.tuple) -> tl.tuple:
    if problem.dropout is None:
        return ()
    else:
        return open_stream(problem.dropout.seed, offset_of(index, problem.rngs))


@triton.jit
def dropout_gain(problem: Problem) -> tl.tensor:
    return 1.0 if problem.dropout is None else problem.dropout.gain


@triton.jit
def drop(
    tile: tl.tensor, problem: Problem, coord: TileCoord, rng: tl.tuple, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Zero the dropped entries. The gain on the others is left to the caller, who can apply it once at the end."""
    if problem.dropout is not None:
        queries, keys = positions_of(problem, coord, CONFIG, BY_KEY)
        threshold = tl.cast(problem.dropout.threshold, tl.uint32) * 2
        words = random_words([along_queries(part, BY_KEY) for part in rng], queries, keys)
        tile = tl.where(words >= threshold, tile, 0.0)
    return tile
