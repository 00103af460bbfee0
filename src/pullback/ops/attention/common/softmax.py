"""The buffer in which the first backward kernel leaves each query's terms: `[..., H, 3, Lq]`.

Each sequence is padded to that kernel's whole tiles, with terms that give every weight 0. The later kernels' tiles
divide those, so they need no check for the end of the queries. Under a layout the padding is to whole runs, and a
tile may also hold runs that lie past it.
"""

import math

import torch
import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, row_pointers, rows_from
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.score_mod import RowTerms
from pullback.ops.attention.common.seqlen_info import Extent
from pullback.ops.block_layout.schedule_device import run_length
from pullback.runtime.sizes import round_up


def empty_row_terms(setup: Setup) -> Matrices:
    (*batch, queries, _), block = setup.call.q.shape, setup.plan.queries.queries
    sequences = math.prod(setup.call.shape[:-3]) if setup.call.is_packed else 0
    shape = (*batch, 3, round_up(queries, block) + sequences * block)
    return setup.axes.by_block(setup.axes.matrices(setup.buffer(shape, torch.float32)), block)


@triton.jit
def _has_terms(problem: Problem, extent: Extent, queries: tl.tensor) -> tl.tensor:
    if problem.schedule is None:
        return tl.full(queries.shape, True, tl.int1)
    else:
        RUN: tl.constexpr = run_length(problem.schedule.block, queries.shape[0])
        return queries < tl.cdiv(extent.queries, RUN) * RUN


@triton.jit
def store_row_terms(
    buffer: Matrices, problem: Problem, index: tl.tuple, extent: Extent, queries: tl.tensor, terms: RowTerms
) -> None:
    for row in tl.static_range(3):
        tl.store(row_pointers(buffer, index, row, queries), terms[row], _has_terms(problem, extent, queries))


@triton.jit
def load_row_terms(
    buffer: Matrices, problem: Problem, index: tl.tuple, extent: Extent, query: tl.tensor, QUERIES: tl.constexpr
) -> RowTerms:
    # One tile, not three vectors: Triton has every thread fetch its own copy of a vector shorter than the program.
    queries = rows_from(query, QUERIES)
    rows = tl.minimum(tl.arange(0, 4), 2).to(tl.int64)[:, None] * (buffer.row // buffer.itemsize)
    pointers = row_pointers(buffer, index, 0, queries)[None, :] + rows
    tile = tl.load(pointers, _has_terms(problem, extent, queries)[None, :], other=0)
    even, odd = tile.reshape(2, 2, QUERIES).permute(2, 0, 1).split()
    largest, delta = even.split()
    return RowTerms(largest, odd.split()[0], delta)
