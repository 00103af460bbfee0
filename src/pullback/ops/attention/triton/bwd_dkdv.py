"""The second backward kernel: dk, dv, and the gradient of key-only biases.

    dv = weights.T @ dout      dk = scale * dscores.T @ q      dkey_bias = sum of dscores over the queries

A program owns one tile of keys in each of a few matrices, and walks the queries of every head in the group. It
computes the scores transposed, so that they feed the next products from registers. Every result has one writer.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, row_pointers, rows_from
from pullback.ops.attention.common.block_info import (
    Place,
    kept_keys,
    load_keys,
    own_starts,
    own_tiles,
    reach_of_keys,
    steps_within,
    take_step,
)
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    all_products,
    load_rows,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.score_mod import dropout_gain, dropout_stream, load_staged, pull_back, through_cap
from pullback.ops.attention.common.seqlen_info import open_matrices, position_of
from pullback.ops.attention.common.softmax import load_row_terms
from pullback.ops.attention.triton.block_sparse import is_part, part_of
from pullback.ops.block_layout.schedule_device import tile_of


@triton.jit
def _store(
    problem: Problem,
    dk: Matrices,
    dv: Matrices,
    index: tl.tuple,
    key: tl.tensor,
    inside: tl.tensor,
    kept: tl.tensor,
    results: tl.tuple,
) -> None:
    store_rows(dk, index, key, kept, results[0], problem.qk_size)
    store_rows(dv, index, key, kept, results[1], problem.v_size)
    if len(problem.key_masks) > 0:
        # A select on the sums would be shorter, but makes ptxas serialise the loop's products.
        store_rows(dk, index, key, inside & ~kept, zero_rows(kept.shape[0], problem.qk_size), problem.qk_size)
        store_rows(dv, index, key, inside & ~kept, zero_rows(kept.shape[0], problem.v_size), problem.v_size)


@triton.jit(do_not_specialize=["interleaved"])
def keys_kernel(
    problem: Problem,
    kv_sizes: tl.tuple,
    dout: Matrices,
    row_terms: Matrices,
    dk: Matrices,
    dv: Matrices,
    dkey_bias: Matrices | None,
    parts: tl.tuple,
    interleaved: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    kv_indices, owner, _split = own_tiles(
        problem, kv_sizes, problem.keys, interleaved, TILES.keys, TILES.matrices, BY_KEY=True
    )
    kv_indices, extent = open_matrices(problem, kv_indices)
    IS_RAGGED: tl.constexpr = (
        problem.packing is not None or problem.kept_keys is not None or problem.schedule is not None
    )
    starts = own_starts(problem, kv_indices[0], owner, TILES.keys)
    if IS_RAGGED and ((starts[0] >= extent.keys) | (extent.queries == 0)):  # any results start as zeros
        return
    key = tile_of(starts, TILES.keys)
    keys, on_edge = rows_from(key, TILES.keys), tl.full([], True, tl.int1)
    inside = keys < extent.keys
    kept = [kept_keys(problem, index, extent, key, TILES.keys) for index in kv_indices]
    stationary = [load_keys(problem, index, extent, key, on_edge, TILES.keys) for index in kv_indices]
    reach = reach_of_keys(problem, kv_indices, extent, starts, TILES)
    sums = [(zero_rows(TILES.keys, problem.qk_size), zero_rows(TILES.keys, problem.v_size)) for _ in kv_indices]

    for head in range(problem.sizes[0]):
        indices = [(head,) + index[1:] for index in kv_indices]
        streams = [dropout_stream(problem, index) for index in indices]
        key_sums = [tl.full([TILES.keys], 0, tl.float32) for _ in indices]
        steps = steps_within(problem, indices[0], owner, reach, TILES.queries)

        for passed in range(steps.start, steps.end, TILES.queries):
            step = take_step(problem, indices[0], owner, reach, steps, passed, TILES.queries)
            query = tile_of(step.starts, TILES.queries)
            if len(step.starts) == 1:
                present = tl.arange(0, TILES.queries) < extent.queries - query
            else:
                present = query < extent.queries
            advanced, advanced_key_sums = (), ()
            for m in tl.static_range(len(indices)):
                k, v = stationary[m]
                place = Place(indices[m], extent, query, starts, step, on_edge)
                q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
                do = load_rows(dout, indices[m], query, present, problem.v_size)
                terms = load_row_terms(row_terms, problem, indices[m], extent, query, TILES.queries)

                products, dweights = all_products(k, q, problem.tf32), all_products(v, do, problem.tf32)
                staged = load_staged(problem, place, TILES, BY_KEY=True)
                weights, dscores = pull_back(
                    products, dweights, staged, terms, problem, place, streams[m], TILES, BY_KEY=True
                )
                dv_sum = add_weighted(sums[m][1], weights, do, problem.tf32)
                dk_sum = add_weighted(sums[m][0], through_cap(dscores, products, problem), q, problem.tf32)
                advanced += ((dk_sum, dv_sum),)
                advanced_key_sums += (key_sums[m] if dkey_bias is None else key_sums[m] + tl.sum(dscores, 1),)
            sums, key_sums = advanced, advanced_key_sums

        if dkey_bias is not None:
            for m in tl.static_range(len(indices)):
                part, positions = part_of(problem, indices[m], owner), position_of(problem, indices[m], extent, keys)
                pointers = row_pointers(dkey_bias, indices[m], part, positions)
                tl.store(pointers, tl.where(kept[m], key_sums[m], 0.0), inside)

    rows = key if problem.kept_keys is None else position_of(problem, kv_indices[0], extent, keys)
    for m in tl.static_range(len(kv_indices)):
        results = scale_rows(sums[m][0], problem.scale), scale_rows(sums[m][1], dropout_gain(problem))
        if len(parts) > 0 and is_part(problem, kv_indices[m], owner):
            _store(problem, parts[0], parts[1], (owner,) + kv_indices[m], 0, inside, kept[m], results)
        else:
            _store(problem, dk, dv, kv_indices[m], rows, inside, kept[m], results)
