"""The gradient of a shared pair bias without atomics, for when torch asks for deterministic algorithms.

    dbias = sum of dscores over the matrices that share the bias

A program owns one tile of the bias and walks those matrices in order. Where the bias has too few tiles to fill the
GPU, the walk is cut into slices, whose partial sums are added afterwards.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, load_tile, store_tile, unravel
from pullback.ops.attention.common.block_info import Place, Step, band_of_queries, load_keys
from pullback.ops.attention.common.head_tiles import all_products, load_rows
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.score_mod import dropout_stream, load_staged, pull_back
from pullback.ops.attention.common.seqlen_info import open_matrices
from pullback.ops.attention.common.softmax import load_row_terms
from pullback.ops.attention.triton.block_sparse import stored_blocks
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div

PROGRAMS_PER_PROCESSOR = 4


@triton.jit
def bias_kernel(
    problem: Problem,
    dout: Matrices,
    row_terms: Matrices,
    partial_sums: Matrices,
    blocks: Matrices | None,
    own_sizes: tl.tuple,
    shared_sizes: tl.tuple,
    shared_count: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    tile_counts = (tl.cdiv(problem.keys, TILES.keys), tl.cdiv(problem.queries, TILES.queries))
    tile, matrix = unravel(tl.program_id(0), tile_counts)
    own, own_slice = unravel(matrix, own_sizes)
    key, query = tile[0] * TILES.keys, tile[1] * TILES.queries
    dbias, yes = tl.full([TILES.queries, TILES.keys], 0, tl.float32), tl.full([], True, tl.int1)

    for number in range(own_slice, shared_count, slices):
        shared = unravel(number, shared_sizes)[0]
        digits = ()
        for axis in tl.static_range(len(shared)):
            digits += (own[axis] + shared[axis],)
        indices, extent = open_matrices(problem, (digits,))
        index = indices[0]
        window = band_of_queries(problem, index, extent, (query,), TILES)
        is_needed = (query < extent.queries) & (window.start <= key) & (key < window.end)
        present = query + tl.arange(0, TILES.queries) < extent.queries
        if blocks is not None:
            rows, columns = (query + tl.arange(0, TILES.queries)) // BLOCK, (key + tl.arange(0, TILES.keys)) // BLOCK
            shape = (tl.cdiv(problem.queries, BLOCK), tl.cdiv(problem.keys, BLOCK))
            stored = present[:, None] & (load_tile(blocks, index, rows, columns, shape, TILES.queries, TILES.keys) != 0)
            is_needed &= tl.max(stored.to(tl.int32)) > 0
        if is_needed:
            q = load_rows(problem.q, index, query, present, problem.qk_size)
            k, v = load_keys(problem, index, extent, key, yes, TILES.keys)
            do = load_rows(dout, index, query, present, problem.v_size)
            terms = load_row_terms(row_terms, problem, index, extent, query, TILES.queries)

            # Finding out what this tile has to check would cost more than checking everything.
            place = Place(index, extent, query, (key,), Step((key,), (), yes, yes), yes)
            staged = load_staged(problem, place, TILES, BY_KEY=False)
            products, dweights = all_products(q, k, problem.tf32), all_products(do, v, problem.tf32)
            stream = dropout_stream(problem, index)
            dscores = pull_back(products, dweights, staged, terms, problem, place, stream, TILES, BY_KEY=False)[1]
            dbias += dscores if blocks is None else tl.where(stored, dscores, 0.0)

    store_tile(partial_sums, (own_slice,) + own, query, key, (problem.queries, problem.keys), dbias)


def sum_in_order(problem: Problem, dout: Matrices, row_terms: Matrices, dbias: Tensor, setup: Setup) -> None:
    axes, tiles = setup.axes, setup.plan.bias
    own_sizes = axes.sizes_of(axes.matrices(dbias))
    shared_sizes = tuple(size // own for size, own in zip(axes.sizes, own_sizes, strict=True))
    shared_count = math.prod(shared_sizes)
    programs = math.prod(own_sizes) * ceil_div(problem.queries, tiles.queries) * ceil_div(problem.keys, tiles.keys)
    # The partial sums take no more memory than one fp32 copy of the bias, or of the queries.
    affordable = max(1, setup.call.q.numel() // dbias.numel())
    slices = min(shared_count, affordable, ceil_div(PROGRAMS_PER_PROCESSOR * current_gpu().sms, programs))

    partial_sums = setup.buffer((slices, *dbias.shape), torch.float32)
    operands = (problem, dout, row_terms, axes.stacked(partial_sums), stored_blocks(setup))
    work = (own_sizes, shared_sizes, shared_count, slices, setup.traits.block, tiles)
    launch(bias_kernel, programs * slices, *operands, *work, **tiles.options)
    opaque(_add_slices, dbias, partial_sums)


def _add_slices(dbias: Tensor, partial_sums: Tensor) -> None:
    dbias.copy_(partial_sums[0] if len(partial_sums) == 1 else partial_sums.sum(0))
