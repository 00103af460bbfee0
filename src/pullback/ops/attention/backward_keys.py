"""The second backward kernel: dk, dv, and the gradient of key-only biases.

    dv = weights.T @ dout      dk = scale * dscores.T @ q      dkey_bias = sum of dscores over the queries

A program owns one tile of keys in each of a few matrices, and walks the queries of every head in the group. It
computes the scores transposed, so that they feed the next products from registers. Every result has one writer.
"""

import triton
import triton.language as tl

from pullback.ops.attention.extents import open_matrices, position_of
from pullback.ops.attention.heads import add_weighted, all_products, load_rows, scale_rows, store_rows, zero_rows
from pullback.ops.attention.problem import Problem
from pullback.ops.attention.row_terms import load_row_terms
from pullback.ops.attention.scores import dropout_gain, dropout_stream, pull_back, through_cap
from pullback.ops.attention.visit import Place, kept_keys, load_keys, own_tiles, reach_of_keys, steps_within, take_step
from pullback.runtime.matrices import Matrices, row_pointers


@triton.jit(do_not_specialize=["interleaved"])
def keys_kernel(
    problem: Problem,
    kv_sizes: tl.tuple,
    dout: Matrices,
    row_terms: Matrices,
    dk: Matrices,
    dv: Matrices,
    dkey_bias: Matrices | None,
    interleaved: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    kv_indices, key, _split = own_tiles(
        problem, kv_sizes, problem.keys, interleaved, TILES.keys, TILES.matrices, BY_KEY=True
    )
    kv_indices, extent = open_matrices(problem, kv_indices)
    IS_RAGGED: tl.constexpr = problem.packing is not None or problem.kept_keys is not None
    if IS_RAGGED and ((key >= extent.keys) | (extent.queries == 0)):  # the results start as zeros
        return
    keys, owner, on_edge = key + tl.arange(0, TILES.keys), key // TILES.keys, tl.full([], True, tl.int1)
    inside = keys < extent.keys
    kept = [kept_keys(problem, index, extent, key, TILES.keys) for index in kv_indices]
    owned = [load_keys(problem, index, extent, key, on_edge, TILES.keys) for index in kv_indices]
    reach = reach_of_keys(problem, kv_indices, extent, key, TILES)
    sums = [(zero_rows(TILES.keys, problem.qk_size), zero_rows(TILES.keys, problem.v_size)) for _ in kv_indices]

    for head in range(problem.sizes[0]):
        indices = [(head,) + index[1:] for index in kv_indices]
        streams = [dropout_stream(problem, index) for index in indices]
        key_sums = [tl.full([TILES.keys], 0, tl.float32) for _ in indices]
        steps = steps_within(problem, indices[0], owner, reach, TILES.queries)

        for step in range(steps.start, steps.end, TILES.queries):
            query, on_band, is_partial = take_step(problem, indices[0], owner, reach, steps, step, TILES.queries)
            present = tl.arange(0, TILES.queries) < extent.queries - query
            advanced, advanced_key_sums = (), ()
            for m in tl.static_range(len(indices)):
                k, v = owned[m]
                place = Place(indices[m], extent, query, key, on_band, is_partial, on_edge)
                q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
                do = load_rows(dout, indices[m], query, present, problem.v_size)
                terms = load_row_terms(row_terms, indices[m], query, TILES.queries)

                products, dweights = all_products(k, q, problem.tf32), all_products(v, do, problem.tf32)
                weights, dscores = pull_back(products, dweights, terms, problem, place, streams[m], TILES, BY_KEY=True)
                dv_sum = add_weighted(sums[m][1], weights, do, problem.tf32)
                dk_sum = add_weighted(sums[m][0], through_cap(dscores, products, problem), q, problem.tf32)
                advanced += ((dk_sum, dv_sum),)
                advanced_key_sums += (key_sums[m] if dkey_bias is None else key_sums[m] + tl.sum(dscores, 1),)
            sums, key_sums = advanced, advanced_key_sums

        if dkey_bias is not None:
            for m in tl.static_range(len(indices)):
                pointers = row_pointers(dkey_bias, indices[m], 0, position_of(problem, indices[m], extent, keys))
                tl.store(pointers, tl.where(kept[m], key_sums[m], 0.0), inside)

    rows = key if problem.kept_keys is None else position_of(problem, kv_indices[0], extent, keys)
    for m in tl.static_range(len(kv_indices)):
        store_rows(dk, kv_indices[m], rows, kept[m], scale_rows(sums[m][0], problem.scale), problem.qk_size)
        store_rows(dv, kv_indices[m], rows, kept[m], scale_rows(sums[m][1], dropout_gain(problem)), problem.v_size)
        if len(problem.key_masks) > 0:
            # A select on the sums would be shorter, but makes ptxas serialise the loop's products.
            hidden = inside & ~kept[m]
            store_rows(dk, kv_indices[m], key, hidden, zero_rows(TILES.keys, problem.qk_size), problem.qk_size)
            store_rows(dv, kv_indices[m], key, hidden, zero_rows(TILES.keys, problem.v_size), problem.v_size)
