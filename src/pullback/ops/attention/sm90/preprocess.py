"""Two small passes, in plain Triton, that leave the sm90 kernel only whole tiles to copy.

*Key terms* are each key's bias, or -inf if it is hidden or past the end. For each batch group, the *edges* are
its first such key, and the one after its last kept key. TMA has no mask, so from the first edge on the kernel
reads *cleaned* copies of k and v, in which hidden keys are zeros: a weight of 0 would not silence a NaN.

The backward's weights are `exp2((score - max) * log2(e) - log2_sum)`. Where it loses no accuracy, a row's max is
*folded* into its `log2_sum`. If all are, the kernels skip that subtraction.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import LOG2_E, NEG_INF
from pullback.device_lib.matrices import Matrices, row_pointers, unravel
from pullback.ops.attention.common.block_info import kept_keys
from pullback.ops.attention.common.head_tiles import load_rows, store_rows
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.seqlen_info import SeqlenInfo, load_seqlens
from pullback.ops.attention.common.softmax import LseDelta, Saved, compute_lse_delta, empty_lse_delta, store_lse_delta
from pullback.ops.attention.sm90.heuristics import ROWS
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, round_up

KEYS, SCAN = tl.constexpr(512), tl.constexpr(512)
LARGEST_FOLDED = tl.constexpr(256.0)  # a weight then errs by at most 2**-15
UNFOLDED = tl.constexpr(3)  # the last counter


class Keys(NamedTuple):
    counters: Tensor  # of work tiles, for up to three launches; and whether a max is unfolded. They start at 0
    terms: Tensor | None = None
    edges: Tensor | None = None
    cleaned: tuple[Tensor, ...] = ()


@triton.jit
def pullback_attn_preprocess_keys(
    problem: Problem,
    sizes: tl.tuple,
    terms: Matrices,
    edges: Matrices,
    cleaned: tl.tuple,
    counters: tl.tensor,
    MATRICES: tl.constexpr,
    STEP: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
) -> None:
    """A program takes some keys of one matrix, and scans its whole batch group's masks."""
    tl.store(counters + tl.arange(0, 4), 0, tl.program_id(0) == 0)
    chunk, matrix = unravel(tl.program_id(0), (tl.cdiv(problem.keys, KEYS),))
    index, first = unravel(matrix, sizes)[0], chunk[0] * KEYS
    seqlen = SeqlenInfo(problem.queries, problem.keys, 0)
    keys, kept = first + tl.arange(0, KEYS), kept_keys(problem, index, seqlen, first, KEYS)
    bias = tl.zeros([KEYS], tl.float32)
    for n in tl.static_range(len(problem.key_biases)):
        bias += tl.load(row_pointers(problem.key_biases[n], index, 0, keys), kept, other=0).to(tl.float32)
    tl.store(
        row_pointers(terms, index, 0, keys), tl.where(kept, bias, NEG_INF), keys < tl.cdiv(problem.keys, 128) * 128
    )

    edge, past_kept = problem.keys, problem.keys
    if len(problem.key_masks) > 0:
        hidden, last_kept = tl.full([SCAN], problem.keys, tl.int32), tl.full([SCAN], -1, tl.int32)
        for start in range(0, problem.keys, SCAN):
            for m in tl.static_range(MATRICES):
                own = (index[0], tl.minimum(index[1] // MATRICES * MATRICES + m, sizes[1] - 1)) + index[2:]
                scanned, is_kept = start + tl.arange(0, SCAN), kept_keys(problem, own, seqlen, start, SCAN)
                hidden = tl.where(is_kept, hidden, tl.minimum(hidden, scanned))
                last_kept = tl.where(is_kept, scanned, last_kept)
        edge, past_kept = tl.min(hidden, 0), tl.max(last_kept, 0) + 1 if SKIP_PADDING else problem.keys
    tl.store(row_pointers(edges, index, 0, 0), edge)
    tl.store(row_pointers(edges, index, 0, 1), past_kept)
    if len(cleaned) > 0:
        end = tl.minimum(first + KEYS, tl.cdiv(past_kept, STEP) * STEP)
        for key in range(tl.maximum(first, edge // STEP * STEP), end, STEP):
            is_kept, inside = kept_keys(problem, index, seqlen, key, STEP), key + tl.arange(0, STEP) < problem.keys
            k, v = (
                load_rows(problem.k, index, key, is_kept, problem.qk_size),
                load_rows(problem.v, index, key, is_kept, problem.v_size),
            )
            store_rows(cleaned[0], index, key, inside, k, problem.qk_size)
            store_rows(cleaned[1], index, key, inside, v, problem.v_size)


def preprocess_keys(problem: Problem, setup: Setup, matrices: int, step: int, skips_padding: bool = True) -> Keys:
    axes, k = setup.axes, setup.call.k
    if setup.call.selection is not None:  # a list may have any block, and all of it is streamed
        step, skips_padding = setup.call.block_size, False
    if setup.call.is_varlen or not (problem.key_masks or problem.key_biases or problem.keys % max(step, ROWS)):
        return Keys(setup.buffer((4,), torch.int32, zeroed=True))
    terms = setup.buffer((*k.shape[:-2], 1, round_up(problem.keys, 128)), torch.float32)
    edges, sizes = setup.buffer((*k.shape[:-2], 1, 4), torch.int32), (1, *axes.sizes[1:])
    cleaned = tuple(setup.buffer(own.shape, own.dtype) for own in (k, setup.call.v) if problem.key_masks)
    results = axes.matrices(terms), axes.matrices(edges), tuple(map(axes.rows, cleaned))
    programs = math.prod(sizes) * ceil_div(problem.keys, KEYS.value)
    counters = setup.buffer((4,), torch.int32)
    arguments = problem, sizes, *results, counters, matrices, step, skips_padding
    launch(pullback_attn_preprocess_keys, programs, *arguments, num_warps=4 if k.shape[-1] <= 128 else 8)
    return Keys(counters, terms, edges, cleaned)


@triton.jit
def pullback_attn_bwd_preprocess(
    problem: Problem, saved: Saved, lse_delta: Matrices, counters: tl.tensor, QUERIES: tl.constexpr
) -> None:
    tile, matrix = unravel(tl.program_id(0), (tl.cdiv(problem.queries, QUERIES),))
    indices, seqlen = load_seqlens(problem, (unravel(matrix, problem.sizes)[0],))
    index, query = indices[0], tile[0] * QUERIES
    if problem.varlen is not None and query >= seqlen.queries:
        return
    queries = query + tl.arange(0, QUERIES)
    present = queries < seqlen.queries
    terms = compute_lse_delta(
        problem, saved, index, query, present, load_rows(saved.dout, index, query, present, problem.v_size)
    )
    stays = present & ~(tl.abs(terms.row_max) <= LARGEST_FOLDED)
    folded = tl.where(present, tl.fma(terms.row_max, LOG2_E, terms.log2_sum), -NEG_INF)
    row_max, log2_sum = tl.where(stays, terms.row_max, 0.0), tl.where(stays, terms.log2_sum, folded)
    store_lse_delta(lse_delta, problem, index, seqlen, queries, LseDelta(row_max, log2_sum, terms.delta))
    tl.store(counters + UNFOLDED + tl.zeros_like(queries), 1, stays)


def preprocess_rows(problem: Problem, saved: Saved, keys: Keys, setup: Setup) -> Tensor:
    """The LSE and delta, which the `triton` backend's bwd_dq finds on its way."""
    call = setup.call
    queries = max(2 * ROWS if call.q.shape[-1] <= 32 and not call.is_varlen else ROWS, call.block_size)
    lse_delta = empty_lse_delta(setup._replace(dq_rows=queries))
    programs = math.prod(problem.sizes) * ceil_div(problem.queries, queries)
    launch(pullback_attn_bwd_preprocess, programs, problem, saved, lse_delta, keys.counters, queries)
    buffer: Tensor = lse_delta.pointer
    return buffer
