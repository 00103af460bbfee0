"""Combine the results of split-KV.

    out = sum(share * its out)      share = its row sum / the total of the row sums, all rescaled to one max

A program takes one query, and adds its splits in order.
"""

import math

import torch
import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOWEST, NEG_INF
from pullback.device_lib.matrices import Matrices, row_pointers, start_of_row, unravel
from pullback.ops.attention.call import LSE_PARTS, Outputs
from pullback.ops.attention.common.params import Setup
from pullback.ops.attention.common.residual import store_residual
from pullback.ops.attention.triton.heuristics import MOST_SPLITS, WIDE
from pullback.runtime.launch import launch
from pullback.runtime.sizes import next_power_of_two

SPLITS = tl.constexpr(MOST_SPLITS)


@triton.jit(do_not_specialize=["queries", "splits"])
def pullback_attn_fwd_combine(
    partial_out: Matrices,
    partial_statistics: Matrices,
    out: Matrices,
    statistics: Matrices,
    sizes: tl.tuple,
    queries: tl.tensor,
    splits: tl.tensor,
    V_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEEPS_RESIDUAL: tl.constexpr,
) -> None:
    digits, matrix = unravel(tl.program_id(0), (queries,))
    index, query = unravel(matrix, sizes)[0], digits[0]
    split, columns = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    own_max = tl.load(row_pointers(partial_statistics, (split,) + index, 0, query), split < splits, other=NEG_INF)
    own_log = tl.load(row_pointers(partial_statistics, (split,) + index, 1, query), split < splits, other=NEG_INF)
    row_max = tl.maximum(tl.max(own_max, 0), LOWEST)
    row_sums = tl.exp(own_max - row_max + own_log)
    row_sum = tl.sum(row_sums, 0)

    pointers = start_of_row(partial_out, (split,) + index, query)[:, None] + columns[None, :]
    values = tl.load(pointers, (own_log != NEG_INF)[:, None] & (columns < V_SIZE)[None, :], other=0)
    combined = tl.sum(values * row_sums[:, None], 0) / tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(row_pointers(out, index, query, columns), combined, columns < V_SIZE)
    tl.store(row_pointers(statistics, index, 0, query), row_max)
    tl.store(row_pointers(statistics, index, 1, query), tl.log(row_sum))
    if KEEPS_RESIDUAL:
        row = query + tl.arange(0, 1)
        store_residual(out, statistics, index, row, row < queries, (combined[None, :],), V_SIZE)


def empty_partials(outputs: Outputs, splits: int, setup: Setup) -> Outputs:
    *batch, queries, _ = outputs.out.shape
    shapes = outputs.out.shape, (*batch, LSE_PARTS, queries)
    partials = Outputs(*(setup.buffer((splits, *shape), torch.float32) for shape in shapes))
    if setup.call.is_varlen:  # some tokens may belong to no sequence
        partials.statistics.fill_(-math.inf)
    return partials


def combine(partials: Outputs, outputs: Outputs, setup: Setup) -> None:
    axes, (queries, v_size) = setup.axes, outputs.out.shape[-2:]
    operands = (*map(axes.stacked, partials), *map(axes.matrices, outputs))
    sizes = axes.sizes_of(operands[-1])
    widths = v_size, max(next_power_of_two(v_size), 8)
    arguments = (*operands, sizes, queries, partials.out.shape[0], *widths, setup.call.keeps_residual)
    launch(pullback_attn_fwd_combine, math.prod(sizes) * queries, *arguments, num_warps=4 if v_size <= WIDE else 8)
