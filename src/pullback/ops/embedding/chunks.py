"""The sorted entries, cut into chunks of equal length. Each is one program's work, so skew unbalances nothing.

A *run* is the entries of one row. One that lies inside a chunk is updated by `backward_runs.py`. One that crosses a
seam leaves a partial sum in each chunk that it touches, which `backward_seams.py` adds in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# A chunk has two partial sums: of the run that came from the chunk before, and of one that starts here and goes on.
CONTINUED, STARTED = tl.constexpr(0), tl.constexpr(1)
# Each kernel reads one word of the clock and writes the other, so that all of its programs see the same step.
STEPS_DONE, THIS_STEP = tl.constexpr(0), tl.constexpr(1)

chunks_kernel = triton.jit(do_not_specialize=["count", "length"])


class Sorted(NamedTuple):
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
    starts: Tensor  # [chunk, length + 1]: where each run starts, and where the last ends
    partials: Tensor  # [chunk, 2, widest]
    squares: Tensor | None  # if given, no row changes, and one entry of each run gets its gradient's squared norm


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
