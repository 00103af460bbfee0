"""The second backward kernel: dk, dv, and the gradient of key-only biases.

    dv = weights.T @ dout      dk = scale * dscores.T @ q      dkey_bias = sum of dscores over the queries

A program keeps one tile of keys in each matrix of a batch group, and streams the queries of every head that reads them.
It computes the scores transposed, so that they feed the next MMAs from registers. Every result has one writer.

Where registers cannot hold both sums, one launch gives dk and another dv. The compiler drops what each does not need.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, row_pointers, rows_from
from pullback.ops.attention.common.block_info import (
    TileCoord,
    kept_keys,
    load_keys,
    mainloop_over,
    own_work,
    query_range,
    starts_of_work,
    take_step,
)
from pullback.ops.attention.common.dropout import dropout_gain, dropout_rng
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    dot_transposed,
    load_rows,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.score_mod import load_staged, score_mod_backward
from pullback.ops.attention.common.seqlen_info import load_seqlens, position_of
from pullback.ops.attention.common.softmax import load_lse_delta, softmax_backward
from pullback.ops.attention.triton.block_sparse import is_part, part_of
from pullback.ops.block_layout.schedule_device import tile_of


@triton.jit
def _store(
    problem: Problem,
    targets: tl.tuple,
    index: tl.tuple,
    key: tl.tensor,
    inside: tl.tensor,
    kept: tl.tensor,
    results: tl.tuple,
    GIVES: tl.constexpr,
) -> None:
    if GIVES != "dv":
        store_rows(targets[0], index, key, kept, results[0], problem.qk_size)
    if GIVES != "dk":
        store_rows(targets[1], index, key, kept, results[1], problem.v_size)
    # A select on the sums would be shorter, but makes ptxas serialise the mainloop's WGMMAs.
    if len(problem.key_masks) > 0 and GIVES != "dv":
        store_rows(targets[0], index, key, inside & ~kept, zero_rows(kept.shape[0], problem.qk_size), problem.qk_size)
    if len(problem.key_masks) > 0 and GIVES != "dk":
        store_rows(targets[1], index, key, inside & ~kept, zero_rows(kept.shape[0], problem.v_size), problem.v_size)


@triton.jit(do_not_specialize=["interleaved"])
def pullback_attn_bwd_dkdv(
    problem: Problem,
    kv_sizes: tl.tuple,
    dout: Matrices,
    lse_delta: Matrices,
    dk: Matrices,
    dv: Matrices,
    dkey_bias: Matrices | None,
    parts: tl.tuple,
    interleaved: tl.tensor,
    GIVES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    kv_indices, work_id, _split = own_work(
        problem, kv_sizes, problem.keys, interleaved, CONFIG.block_n, CONFIG.matrices, BY_KEY=True
    )
    kv_indices, seqlen = load_seqlens(problem, kv_indices)
    IS_RAGGED: tl.constexpr = (
        problem.varlen is not None or problem.kept_keys is not None or problem.schedule is not None
    )
    starts = starts_of_work(problem, kv_indices[0], work_id, CONFIG.block_n)
    if IS_RAGGED and ((starts[0] >= seqlen.keys) | (seqlen.queries == 0)):  # any results start as zeros
        return
    key = tile_of(starts, CONFIG.block_n)
    keys, on_edge = rows_from(key, CONFIG.block_n), tl.full([], True, tl.int1)
    inside = keys < seqlen.keys
    kept = [kept_keys(problem, index, seqlen, key, CONFIG.block_n) for index in kv_indices]
    stationary = [load_keys(problem, index, seqlen, key, on_edge, CONFIG.block_n) for index in kv_indices]
    block_info = query_range(problem, kv_indices, seqlen, starts, CONFIG)
    sums = [(zero_rows(CONFIG.block_n, problem.qk_size), zero_rows(CONFIG.block_n, problem.v_size)) for _ in kv_indices]

    for head in range(problem.sizes[0]):
        indices = [(head,) + index[1:] for index in kv_indices]
        rngs = [dropout_rng(problem, index) for index in indices]
        key_sums = [tl.full([CONFIG.block_n], 0, tl.float32) for _ in indices]
        mainloop = mainloop_over(problem, indices[0], work_id, block_info, CONFIG.block_m)

        for passed in range(mainloop.start, mainloop.end, CONFIG.block_m):
            step = take_step(problem, indices[0], work_id, block_info, mainloop, passed, CONFIG.block_m)
            query = tile_of(step.starts, CONFIG.block_m)
            if len(tl.cast(query, tl.int32).shape) == 0:
                present = tl.arange(0, CONFIG.block_m) < seqlen.queries - query
            else:
                present = query < seqlen.queries
            advanced, advanced_key_sums = (), ()
            for m in tl.static_range(len(indices)):
                k, v = stationary[m]
                coord = TileCoord(indices[m], seqlen, query, starts, step, on_edge)
                q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
                do = load_rows(dout, indices[m], query, present, problem.v_size)
                stats = load_lse_delta(lse_delta, problem, indices[m], seqlen, query, CONFIG.block_m)

                qk = dot_transposed(k, q, problem.precision, BY_KEY=True)
                dweights = dot_transposed(v, do, problem.precision, BY_KEY=True)
                staged = load_staged(problem, coord, CONFIG, BY_KEY=True)
                weights, dscores = softmax_backward(
                    qk, dweights, staged, stats, problem, coord, rngs[m], CONFIG, BY_KEY=True
                )
                dv_sum = add_weighted(sums[m][1], weights, do, problem.precision)
                dk_sum = add_weighted(sums[m][0], score_mod_backward(dscores, qk, problem), q, problem.precision)
                advanced += ((dk_sum, dv_sum),)
                advanced_key_sums += (key_sums[m] if dkey_bias is None else key_sums[m] + tl.sum(dscores, 1),)
            sums, key_sums = advanced, advanced_key_sums

        if dkey_bias is not None:
            for m in tl.static_range(len(indices)):
                part, positions = part_of(problem, indices[m], work_id), position_of(problem, indices[m], seqlen, keys)
                pointers = row_pointers(dkey_bias, indices[m], part, positions)
                tl.store(pointers, tl.where(kept[m], key_sums[m], 0.0), inside)

    rows = key if problem.kept_keys is None else position_of(problem, kv_indices[0], seqlen, keys)
    for m in tl.static_range(len(kv_indices)):
        results = scale_rows(sums[m][0], problem.scale), scale_rows(sums[m][1], dropout_gain(problem.dropout))
        if len(parts) > 0 and is_part(problem, kv_indices[m], work_id):
            _store(problem, parts, (work_id,) + kv_indices[m], 0, inside, kept[m], results, GIVES)
        else:
            _store(problem, (dk, dv), kv_indices[m], rows, inside, kept[m], results, GIVES)
