"""The gradient of a shared pair bias or a table, summed in a fixed order for torch's deterministic mode.

    dbias = sum of dscores over the matrices that share the bias

A program keeps one tile of the bias, and loops over those matrices in order. Where the bias has too few tiles to fill
the GPU, that loop is cut into slices, whose partial sums are added afterwards.

For a relative bias, a program sums the tiles along one diagonal of one matrix, which all read the same entries.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, load_tile, store_tile, unravel
from pullback.ops.attention.common.bias_gradients import reduce_into
from pullback.ops.attention.common.block_info import Step, TileCoord, keys_in_window, load_keys
from pullback.ops.attention.common.dropout import dropout_rng
from pullback.ops.attention.common.head_tiles import dot_transposed, load_rows
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.relative_bias import add_diagonals, zero_diagonals
from pullback.ops.attention.common.score_mod import load_staged
from pullback.ops.attention.common.seqlen_info import SeqlenInfo, load_seqlens
from pullback.ops.attention.common.softmax import load_lse_delta, softmax_backward
from pullback.ops.attention.triton.block_sparse import stored_blocks
from pullback.ops.attention.triton.heuristics import Config
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div

PROGRAMS_PER_SM = 4


@triton.jit
def _with_dscores(
    dbias: tl.tensor,
    problem: Problem,
    dout: Matrices,
    lse_delta: Matrices,
    blocks: Matrices | None,
    index: tl.tuple,
    seqlen: SeqlenInfo,
    query: tl.tensor,
    key: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`dbias` plus one tile of dscores."""
    yes = tl.full([], True, tl.int1)
    window = keys_in_window(problem, index, seqlen, (query,), CONFIG)
    is_needed = (query < seqlen.queries) & (window.start <= key) & (key < window.end)
    present = query + tl.arange(0, CONFIG.block_m) < seqlen.queries
    if blocks is not None:
        rows, columns = (
            (query + tl.arange(0, CONFIG.block_m)) // BLOCK_ROWS,
            (key + tl.arange(0, CONFIG.block_n)) // BLOCK,
        )
        shape = (tl.cdiv(problem.queries, BLOCK_ROWS), tl.cdiv(problem.keys, BLOCK))
        stored = present[:, None] & (
            load_tile(blocks, index, rows, columns, shape, CONFIG.block_m, CONFIG.block_n) != 0
        )
        is_needed &= tl.max(stored.to(tl.int32)) > 0
    if is_needed:
        q = load_rows(problem.q, index, query, present, problem.qk_size)
        k, v = load_keys(problem, index, seqlen, key, yes, CONFIG.block_n)
        do = load_rows(dout, index, query, present, problem.v_size)
        stats = load_lse_delta(lse_delta, problem, index, seqlen, query, CONFIG.block_m)

        # Finding out what this tile has to mask would cost more than applying every mask.
        coord = TileCoord(index, seqlen, query, (key,), Step((key,), (), yes, yes), yes)
        staged = load_staged(problem, coord, CONFIG, BY_KEY=False)
        qk, dweights = dot_transposed(q, k, problem.precision), dot_transposed(do, v, problem.precision)
        rng = dropout_rng(problem, index)
        dscores = softmax_backward(qk, dweights, staged, stats, problem, coord, rng, CONFIG, BY_KEY=False)[1]
        dbias += dscores if blocks is None else tl.where(stored, dscores, 0.0)
    return dbias


@triton.jit
def pullback_attn_bwd_dbias(
    problem: Problem,
    dout: Matrices,
    lse_delta: Matrices,
    partial_sums: Matrices,
    blocks: Matrices | None,
    own_sizes: tl.tuple,
    shared_sizes: tl.tuple,
    shared_count: tl.tensor,
    slices: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    tile_counts = (tl.cdiv(problem.keys, CONFIG.block_n), tl.cdiv(problem.queries, CONFIG.block_m))
    tile, matrix = unravel(tl.program_id(0), tile_counts)
    own, own_slice = unravel(matrix, own_sizes)
    key, query = tile[0] * CONFIG.block_n, tile[1] * CONFIG.block_m
    dbias = tl.full([CONFIG.block_m, CONFIG.block_n], 0, tl.float32)

    for number in range(own_slice, shared_count, slices):
        shared = unravel(number, shared_sizes)[0]
        digits = ()
        for axis in tl.static_range(len(shared)):
            digits += (own[axis] + shared[axis],)
        indices, seqlen = load_seqlens(problem, (digits,))
        dbias = _with_dscores(
            dbias, problem, dout, lse_delta, blocks, indices[0], seqlen, query, key, BLOCK_ROWS, BLOCK, CONFIG
        )

    store_tile(partial_sums, (own_slice,) + own, query, key, (problem.queries, problem.keys), dbias)


@triton.jit
def pullback_attn_bwd_dtable(
    problem: Problem,
    dout: Matrices,
    lse_delta: Matrices,
    sums: Matrices,
    blocks: Matrices | None,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    below = (tl.cdiv(problem.queries, CONFIG.block_m) - 1) * (CONFIG.block_m // CONFIG.block_n)
    diagonal, matrix = unravel(tl.program_id(0), (below + tl.cdiv(problem.keys, CONFIG.block_n),))
    indices, seqlen = load_seqlens(problem, (unravel(matrix, problem.sizes)[0],))
    offset = (diagonal[0] - below) * CONFIG.block_n  # from a tile's first query to its first key
    first = tl.cdiv(tl.maximum(-offset, 0), CONFIG.block_m) * CONFIG.block_m
    total = tl.full([CONFIG.block_m, CONFIG.block_n], 0, tl.float32)
    for query in range(first, tl.minimum(seqlen.queries, seqlen.keys - offset), CONFIG.block_m):
        key = query + offset
        total = _with_dscores(
            total, problem, dout, lse_delta, blocks, indices[0], seqlen, query, key, BLOCK_ROWS, BLOCK, CONFIG
        )
    # Each sum starts at 0 and gets at most two additions, which commute.
    add_diagonals(sums, problem, indices[0], seqlen, (0,), (offset,), total)


def _block_of(setup: Setup) -> tuple[int, int]:
    return 1 if setup.call.by_token else setup.traits.block, setup.traits.block


def sum_diagonals_in_order(
    problem: Problem, dout: Matrices, lse_delta: Matrices, dtable: Tensor, setup: Setup, config: Config
) -> None:
    config = config._replace(block_n=min(config.shape))
    below = (ceil_div(problem.queries, config.block_m) - 1) * (config.block_m // config.block_n)
    programs = math.prod(setup.axes.sizes) * (below + ceil_div(problem.keys, config.block_n))
    sums = zero_diagonals(dtable, setup.call.shape[:-2], setup)
    operands = (problem, dout, lse_delta, setup.axes.matrices(sums), stored_blocks(setup))
    launch(pullback_attn_bwd_dtable, programs, *operands, *_block_of(setup), config, **config.options)
    opaque(reduce_into, dtable, sums, setup.call)


def sum_in_order(
    problem: Problem, dout: Matrices, lse_delta: Matrices, dbias: Tensor, setup: Setup, config: Config
) -> None:
    axes = setup.axes
    own_sizes = axes.sizes_of(axes.matrices(dbias))
    shared_sizes = tuple(size // own for size, own in zip(axes.sizes, own_sizes, strict=True))
    shared_count = math.prod(shared_sizes)
    programs = math.prod(own_sizes) * ceil_div(problem.queries, config.block_m) * ceil_div(problem.keys, config.block_n)
    # The partial sums take no more memory than one fp32 copy of the bias, or of the queries.
    affordable = max(1, setup.call.q.numel() // dbias.numel())
    slices = min(shared_count, affordable, ceil_div(PROGRAMS_PER_SM * current_gpu().sms, programs))

    partial_sums = setup.buffer((slices, *dbias.shape), torch.float32)
    operands = (problem, dout, lse_delta, axes.stacked(partial_sums), stored_blocks(setup))
    work = (own_sizes, shared_sizes, shared_count, slices, *_block_of(setup), config)
    launch(pullback_attn_bwd_dbias, programs * slices, *operands, *work, **config.options)
    opaque(_add_slices, dbias, partial_sums)


def _add_slices(dbias: Tensor, partial_sums: Tensor) -> None:
    dbias.copy_(partial_sums[0] if len(partial_sums) == 1 else partial_sums.sum(0))
