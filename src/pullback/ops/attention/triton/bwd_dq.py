"""The first backward kernel: dq, and the gradients of pair biases, a relative bias, row biases and sinks.

    delta = sum(out * dout) - dlse      dscores = weights * (dout @ v.T - delta)      dq = scale * dscores @ k

A program keeps one tile of queries in each matrix of a batch group, and streams the keys, so dq never leaves its
registers. A pair bias's gradient is dscores: stored where each matrix has its own, and where matrices share one, summed
over the batch group and added atomically. The kernel also leaves the LSE and delta for the kernels that follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.exponentials import NEG_INF
from pullback.device_lib.matrices import Matrices, row_pointers, rows_from, store_tile, tile_inside, tile_pointers
from pullback.ops.attention.common.bias_layout import Sums, add_to_sums
from pullback.ops.attention.common.block_info import (
    TileCoord,
    is_repeat,
    key_range,
    load_keys,
    mainloop_over,
    own_work,
    queries_of_work,
    starts_of_work,
    take_step,
)
from pullback.ops.attention.common.dropout import dropout_rng
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    dot_transposed,
    load_rows,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.relative_bias import add_diagonals
from pullback.ops.attention.common.score_mod import load_for_head, load_staged, score_mod_backward
from pullback.ops.attention.common.seqlen_info import load_seqlens
from pullback.ops.attention.common.softmax import (
    LseDelta,
    Saved,
    compute_lse_delta,
    softmax_backward,
    store_lse_delta,
    weights_of,
)
from pullback.ops.attention.triton.block_sparse import is_first_part, is_part
from pullback.ops.block_layout.schedule_device import last_of, tile_of


class PairGradients(NamedTuple):
    stored: tuple[Matrices, ...]
    summed: tuple[Sums, ...]
    added: tuple[Matrices, ...]  # plain fp32 sums, because a layout's tiles have no fragment order
    diagonals: tuple[Matrices, ...]  # the table's, if it is wanted


@triton.jit
def _sink_gradients(problem: Problem, index: tl.tuple, stats: LseDelta) -> tl.tensor:
    """Each row's. A sink is a score whose value is 0."""
    if problem.sinks is None:
        return tl.zeros_like(stats.delta)
    else:
        return -weights_of(load_for_head(problem.sinks, index), stats.row_max, stats.log2_sum) * stats.delta


@triton.jit
def _row_gradients(
    problem: Problem, saved: Saved, index: tl.tuple, queries: tl.tensor, present: tl.tensor, stats: LseDelta
) -> tl.tensor:
    """Of a bias on a whole row. Moving the row and its sink together would change only the LSE."""
    drows = -_sink_gradients(problem, index, stats)
    if saved.dlse is not None:
        log_sum = tl.load(row_pointers(saved.statistics, index, 1, queries), present, other=NEG_INF)
        drows += tl.load(row_pointers(saved.dlse, index, 0, queries), log_sum != NEG_INF, other=0)
    return drows


@triton.jit(do_not_specialize=["interleaved"])
def pullback_attn_bwd_dq(
    problem: Problem,
    saved: Saved,
    dq: Matrices,
    parts: tl.tuple,
    dbiases: PairGradients,
    drows: Matrices | None,
    dsinks: Matrices | None,
    lse_delta: Matrices,
    interleaved: tl.tensor,
    HOISTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    indices, work_id, _split = own_work(
        problem, problem.sizes, problem.queries, interleaved, CONFIG.block_m, CONFIG.matrices, BY_KEY=False
    )
    indices, seqlen = load_seqlens(problem, indices)
    starts = starts_of_work(problem, indices[0], work_id, CONFIG.block_m)
    if (problem.varlen is not None or problem.schedule is not None) and starts[0] >= seqlen.queries:
        return
    indices, query = queries_of_work(problem, indices, starts, CONFIG.block_m)
    queries, shape = rows_from(query, CONFIG.block_m), (problem.queries, problem.keys)

    stationary = ()
    for m in tl.static_range(len(indices)):
        present = queries < tl.where(is_repeat(indices, m), 0, seqlen.queries)
        q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
        dout = load_rows(saved.dout, indices[m], query, present, problem.v_size)
        stationary += ((q, dout, compute_lse_delta(problem, saved, indices[m], query, present, dout)),)
    rngs = [dropout_rng(problem, index) for index in indices]
    # To skip the padding, a stored gradient would have to be zeroed first, which costs more.
    block_info = key_range(problem, indices, seqlen, work_id, starts, CONFIG, SKIP_PADDING=len(dbiases.stored) == 0)
    mainloop = mainloop_over(problem, indices[0], work_id, block_info, CONFIG.block_n)
    dqs = [zero_rows(CONFIG.block_m, problem.qk_size) for _ in indices]

    for passed in tl.range(mainloop.start, mainloop.end, CONFIG.block_n, disable_licm=not HOISTS):
        step = take_step(problem, indices[0], work_id, block_info, mainloop, passed, CONFIG.block_n)
        key, on_edge = tile_of(step.starts, CONFIG.block_n), last_of(step.starts, CONFIG.block_n) >= block_info.edge_key
        advanced, all_dscores = (), ()
        for m in tl.static_range(len(indices)):
            q, dout = stationary[m][:2]
            stats = LseDelta(*stationary[m][2])  # a tuple that grows forgets its members' field names
            coord = TileCoord(indices[m], seqlen, query, step.starts, step, on_edge)
            k, v = load_keys(problem, indices[m], seqlen, key, on_edge, CONFIG.block_n)

            # If the shared bias were loaded after the first matrix's MMAs, Triton would lay that one's scores out
            # otherwise than the rest, and compute them twice to add them up.
            staged = load_staged(problem, coord, CONFIG, BY_KEY=False)
            qk, dweights = dot_transposed(q, k, problem.precision), dot_transposed(dout, v, problem.precision)
            dscores = softmax_backward(qk, dweights, staged, stats, problem, coord, rngs[m], CONFIG, BY_KEY=False)[1]
            advanced += (add_weighted(dqs[m], score_mod_backward(dscores, qk, problem), k, problem.precision),)
            all_dscores += (dscores,)
        dqs = advanced

        # A program has several matrices only along an axis that every pair bias shares.
        dpair = all_dscores[0]
        for m in tl.static_range(1, len(indices)):
            dpair += all_dscores[m]
        for n in tl.static_range(len(dbiases.stored)):
            store_tile(dbiases.stored[n], indices[0], query, key, shape, dpair)
        for n in tl.static_range(len(dbiases.summed)):
            add_to_sums(dbiases.summed[n], indices[0], (query, key), dpair, indices[0][1] // CONFIG.matrices)
        for n in tl.static_range(len(dbiases.added)):
            pointers = tile_pointers(dbiases.added[n], indices[0], query, key, CONFIG.block_m, CONFIG.block_n)
            inside = tile_inside(dbiases.added[n], query, key, shape, CONFIG.block_m, CONFIG.block_n)
            tl.atomic_add(pointers, dpair, inside, sem="relaxed")
        if len(dbiases.diagonals) > 0:
            add_diagonals(dbiases.diagonals[0], problem, indices[0], seqlen, starts, step.starts, dpair)

    for m in tl.static_range(len(indices)):
        if not is_repeat(indices, m):
            present, stats = queries < seqlen.queries, LseDelta(*stationary[m][2])
            scaled = scale_rows(dqs[m], problem.scale)
            if len(parts) > 0 and is_part(problem, indices[m], work_id):
                store_rows(parts[0], (work_id,) + indices[m], 0, present, scaled, problem.qk_size)
            else:
                store_rows(dq, indices[m], query, present, scaled, problem.qk_size)
            store_lse_delta(lse_delta, problem, indices[m], seqlen, queries, stats)
            if drows is not None:
                gradients = _row_gradients(problem, saved, indices[m], queries, present, stats)
                tl.store(row_pointers(drows, indices[m], 0, queries), gradients, present)
            if dsinks is not None and problem.schedule is not None and problem.schedule.by_token:
                tl.store(
                    row_pointers(dsinks, indices[m], 0, queries), _sink_gradients(problem, indices[m], stats), present
                )
            elif dsinks is not None:
                dsink = tl.sum(_sink_gradients(problem, indices[m], stats))
                tl.store(
                    row_pointers(dsinks, indices[m], 0, work_id), dsink, is_first_part(problem, indices[m], work_id)
                )
