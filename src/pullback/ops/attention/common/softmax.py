"""The online softmax, and its backward from the saved LSE and `delta = sum(out * dout) - dlse`.

The first backward kernel leaves the LSE and delta for the others in a buffer, `[..., H, 3, Lq]`. Each sequence is
padded to that kernel's whole tiles, with values that give every weight 0. The later kernels' tiles divide those, so
they need no check for the end of the queries. Under a layout the padding is to whole runs, and a tile may also hold
runs that lie past it. A selection for each token has no padding.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOG2_E, NEG_INF, exp_below
from pullback.device_lib.matrices import Matrices, row_pointers, rows_from
from pullback.ops.attention.call import Cotangents, Outputs
from pullback.ops.attention.common.batch_axes import Axes
from pullback.ops.attention.common.block_info import TileCoord, along_queries
from pullback.ops.attention.common.dropout import drop
from pullback.ops.attention.common.head_tiles import load_rows, rowwise_dot
from pullback.ops.attention.common.mask import apply_mask
from pullback.ops.attention.common.params import Dropout, Problem, Setup
from pullback.ops.attention.common.residual import with_residual
from pullback.ops.attention.common.score_mod import apply_score_mod
from pullback.ops.attention.common.seqlen_info import SeqlenInfo
from pullback.ops.block_layout.schedule_device import run_length
from pullback.runtime.sizes import round_up


class Saved(NamedTuple):
    """The forward's results, and their cotangents."""

    out: Matrices
    statistics: Matrices
    dout: Matrices
    dlse: Matrices | None

    @staticmethod
    def of(outputs: Outputs, cotangents: Cotangents, axes: Axes) -> "Saved":
        return Saved(
            axes.of_queries(axes.rows(outputs.out)),
            axes.by_query(axes.matrices(outputs.statistics)),
            axes.of_queries(axes.rows(cotangents.out)),
            None if cotangents.lse is None else axes.by_query(axes.matrices(cotangents.lse.unsqueeze(-2))),
        )


class LseDelta(NamedTuple):
    """What the backward needs of each query."""

    row_max: tl.tensor
    log2_sum: tl.tensor
    delta: tl.tensor


@triton.jit
def online_softmax(scores: tl.tensor, row_max: tl.tensor) -> tl.tuple:
    """The rows' new max, the tile's weights below it, and the factor that rescales all that was summed before."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    return new_max, exp_below(scores, new_max[:, None]), exp_below(row_max, new_max)


@triton.jit
def weights_of(scores: tl.tensor, row_max: tl.tensor, log2_sum: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - row_max) * LOG2_E - log2_sum)


@triton.jit
def dscores_of(
    weights: tl.tensor, dropped: tl.tensor, dweights: tl.tensor, delta: tl.tensor, dropout: Dropout | None
) -> tl.tensor:
    if dropout is None:
        return weights * (dweights - delta)
    else:
        return dropped * (dweights * dropout.gain) - weights * delta


@triton.jit
def softmax_backward(
    qk: tl.tensor,
    dweights: tl.tensor,
    staged: tl.tuple,
    stats: LseDelta,
    problem: Problem,
    coord: TileCoord,
    rng: tl.tuple,
    CONFIG: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tuple:
    """From q @ k.T and dout @ v.T: the weights after dropout, without its 1 / (1 - p); and the scores' gradient."""
    scores = apply_mask(apply_score_mod(qk, staged, problem, coord, CONFIG, BY_KEY), problem, coord, CONFIG, BY_KEY)
    weights = weights_of(scores, along_queries(stats.row_max, BY_KEY), along_queries(stats.log2_sum, BY_KEY))
    delta, dropped = along_queries(stats.delta, BY_KEY), drop(weights, problem, coord, rng, CONFIG, BY_KEY)
    return dropped, dscores_of(weights, dropped, dweights, delta, problem.dropout)


@triton.jit
def compute_lse_delta(
    problem: Problem, saved: Saved, index: tl.tuple, query: tl.tensor, present: tl.tensor, dout: tl.tuple
) -> LseDelta:
    queries = rows_from(query, present.shape[0])
    # An absent row's max is +inf, which makes all its weights 0.
    row_max = tl.load(row_pointers(saved.statistics, index, 0, queries), present, other=float("inf"))
    log_sum = tl.load(row_pointers(saved.statistics, index, 1, queries), present, other=0)
    out = load_rows(saved.out, index, query, present, problem.v_size)
    if problem.keeps_residual:
        out = with_residual(out, saved.statistics, index, queries, present, problem.v_size)
    delta = rowwise_dot(out, dout, problem.precision)
    if saved.dlse is not None:
        delta -= tl.load(row_pointers(saved.dlse, index, 0, queries), present, other=0)
    empty = log_sum == NEG_INF
    return LseDelta(row_max, tl.where(empty, 0.0, log_sum * LOG2_E), tl.where(empty, 0.0, delta))


def empty_lse_delta(setup: Setup) -> Matrices:
    (*batch, queries, _), block = setup.call.q.shape, setup.dq_rows
    sequences = math.prod(setup.call.shape[:-3]) if setup.call.is_varlen else 0
    shape = (*batch, 3, round_up(queries, block) + sequences * block)
    return setup.axes.by_block(setup.axes.matrices(setup.buffer(shape, torch.float32)), block)


@triton.jit
def _has_lse(problem: Problem, seqlen: SeqlenInfo, queries: tl.tensor) -> tl.tensor:
    if problem.schedule is None:
        return tl.full(queries.shape, True, tl.int1)
    elif problem.schedule.by_token:
        return queries < seqlen.queries
    else:
        RUN: tl.constexpr = run_length(problem.schedule.block, queries.shape[0])
        return queries < tl.cdiv(seqlen.queries, RUN) * RUN


@triton.jit
def store_lse_delta(
    buffer: Matrices, problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, queries: tl.tensor, stats: LseDelta
) -> None:
    for row in tl.static_range(3):
        tl.store(row_pointers(buffer, index, row, queries), stats[row], _has_lse(problem, seqlen, queries))


@triton.jit
def load_lse_delta(
    buffer: Matrices, problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, query: tl.tensor, QUERIES: tl.constexpr
) -> LseDelta:
    # One tile, not three vectors: Triton has every thread fetch its own copy of a vector shorter than the program.
    queries = rows_from(query, QUERIES)
    rows = tl.minimum(tl.arange(0, 4), 2).to(tl.int64)[:, None] * (buffer.row // buffer.itemsize)
    pointers = row_pointers(buffer, index, 0, queries)[None, :] + rows
    tile = tl.load(pointers, _has_lse(problem, seqlen, queries)[None, :], other=0)
    even, odd = tile.reshape(2, 2, QUERIES).permute(2, 0, 1).split()
    row_max, delta = even.split()
    return LseDelta(row_max, odd.split()[0], delta)
