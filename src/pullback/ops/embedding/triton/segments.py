"""The sorted indices, cut into chunks of equal length. A program takes one chunk, so skewed ids stay load-balanced.

A *segment* is the indices of one row. `bwd_update.py` updates those that lie inside a chunk. One that crosses a chunk's
boundary leaves a partial sum in each chunk that it touches, and `bwd_fixup.py` adds those in order, as in Stream-K.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import linearised

SKIP_UPDATE = tl.constexpr(linearised.SKIP_UPDATE)
# A chunk has two partial sums: of the segment that it continues, and of one that starts in it and runs past its end.
CONTINUED, STARTED = tl.constexpr(0), tl.constexpr(1)
# Each kernel reads one word of the clock and writes the other, so that all of its programs see the same step.
STEPS_DONE, THIS_STEP = tl.constexpr(0), tl.constexpr(1)

chunks_kernel = triton.jit(do_not_specialize=["count", "length"])


class SortedIndices(NamedTuple):
    keys: Tensor
    order: Tensor  # where each key was before the sort, which is where its source and its scale still are
    sources: Tensor  # in the gradient, in units of the alignment
    scales: Tensor | None
    gradient: Tensor


class Chunk(NamedTuple):
    first: tl.tensor
    end: tl.tensor
    key_before: tl.tensor
    key_after: tl.tensor


class Scratch(NamedTuple):
    sources: Tensor  # in sorted order, as are the scales
    scales: Tensor | None
    starts: Tensor  # [chunk, length + 1]: where each segment starts, and where the last ends
    partials: Tensor  # [chunk, 2, widest]
    squares: Tensor | None  # if given, no row changes, and one element for each segment gets its squared norm


@triton.jit
def own_chunk(keys: tl.tensor, count: tl.tensor, length: tl.tensor) -> Chunk:
    first = tl.program_id(0) * length
    end = tl.minimum(first + length, count)
    return Chunk(first, end, tl.load(keys + first - 1, first > 0, -1), tl.load(keys + end, end < count, -1))


@triton.jit
def partial_sums(
    partials: tl.tensor, chunks: tl.tensor, which: tl.tensor, COLUMNS: tl.constexpr, WIDEST: tl.constexpr
) -> tl.tensor:
    return partials + ((chunks.to(tl.int64) * 2 + which) * WIDEST)[:, None] + tl.arange(0, COLUMNS)[None, :]
