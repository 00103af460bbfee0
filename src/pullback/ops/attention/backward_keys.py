"""The second backward kernel: dk, dv, and the gradient of key-only biases.

    dv = weights.T @ dout      dk = scale * dscores.T @ q      dkey_bias = sum of dscores over the queries

A program owns one tile of keys in each of a few matrices, and walks the queries of every head in the group. It
computes the scores transposed, so that they feed the next products from registers. Every result has one writer.
"""

import triton
import triton.language as tl

from pullback.ops.attention.heads import add_weighted, all_products, load_rows, scale_rows, store_rows, zero_rows
from pullback.ops.attention.problem import Problem
from pullback.ops.attention.row_terms import load_row_terms
from pullback.ops.attention.scores import Place, dropout_gain, dropout_stream, pull_back
from pullback.ops.attention.visit import kept_keys, load_keys, own_tiles, start_of_queries
from pullback.runtime.matrices import Matrices, row_pointers


@triton.jit
def keys_kernel(
    problem: Problem,
    kv_sizes: tl.tuple,
    dout: Matrices,
    row_terms: Matrices,
    dk: Matrices,
    dv: Matrices,
    dkey_bias: Matrices | None,
    TILES: tl.constexpr,
) -> None:
    kv_indices, key = own_tiles(kv_sizes, problem.keys, TILES.keys, TILES.matrices, LAST_FIRST=False)
    keys = key + tl.arange(0, TILES.keys)
    inside = keys < problem.keys
    kept = [kept_keys(problem, index, key, TILES.keys) for index in kv_indices]
    owned = [load_keys(problem, index, key, key, TILES.keys) for index in kv_indices]
    start = start_of_queries(problem, kv_indices, key, TILES)
    sums = [(zero_rows(TILES.keys, problem.qk_size), zero_rows(TILES.keys, problem.v_size)) for _ in kv_indices]

    for head in range(problem.sizes[0]):
        indices = [(head,) + index[1:] for index in kv_indices]
        streams = [dropout_stream(problem, index) for index in indices]
        key_sums = [tl.full([TILES.keys], 0, tl.float32) for _ in indices]

        for query in range(start, problem.queries, TILES.queries):
            present = tl.arange(0, TILES.queries) < problem.queries - query
            advanced, advanced_key_sums = (), ()
            for m in tl.static_range(len(indices)):
                k, v = owned[m]
                place = Place(indices[m], query, key, key)
                q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
                do = load_rows(dout, indices[m], query, present, problem.v_size)
                terms = load_row_terms(row_terms, indices[m], query, TILES.queries)

                products, dweights = all_products(k, q, problem.tf32), all_products(v, do, problem.tf32)
                weights, dscores = pull_back(products, dweights, terms, problem, place, streams[m], TILES, BY_KEY=True)
                dv_sum = add_weighted(sums[m][1], weights, do, problem.tf32)
                advanced += ((add_weighted(sums[m][0], dscores, q, problem.tf32), dv_sum),)
                advanced_key_sums += (key_sums[m] if dkey_bias is None else key_sums[m] + tl.sum(dscores, 1),)
            sums, key_sums = advanced, advanced_key_sums

        if dkey_bias is not None:
            for m in tl.static_range(len(indices)):
                tl.store(row_pointers(dkey_bias, indices[m], 0, keys), tl.where(kept[m], key_sums[m], 0.0), inside)

    for m in tl.static_range(len(kv_indices)):
        store_rows(dk, kv_indices[m], key, kept[m], scale_rows(sums[m][0], problem.scale), problem.qk_size)
        store_rows(dv, kv_indices[m], key, kept[m], scale_rows(sums[m][1], dropout_gain(problem)), problem.v_size)
        if len(problem.key_masks) > 0:
            # A select on the sums would be shorter, but makes ptxas serialise the loop's products.
            hidden = inside & ~kept[m]
            store_rows(dk, kv_indices[m], key, hidden, zero_rows(TILES.keys, problem.qk_size), problem.qk_size)
            store_rows(dv, kv_indices[m], key, hidden, zero_rows(TILES.keys, problem.v_size), problem.v_size)
