"""The first backward kernel: dq, and the gradients of pair biases, row biases and sinks.

    delta = sum(out * dout) - dlse      dscores = weights * (dout @ v.T - delta)      dq = scale * dscores @ k

A program owns one tile of queries in each of a few matrices, and walks the keys, so dq never leaves its registers.
A pair bias's gradient is dscores: stored where each matrix has its own, and where matrices share one, summed over the
program's matrices and added atomically. The kernel also leaves each query's terms for the kernels that follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.exponentials import HIDDEN, LOG2_E
from pullback.device_lib.matrices import Matrices, row_pointers, rows_from, store_tile, tile_inside, tile_pointers
from pullback.ops.attention.common.bias_layout import Sums, add_to_sums
from pullback.ops.attention.common.block_info import (
    Place,
    is_repeat,
    load_keys,
    own_starts,
    own_tiles,
    reach_of_queries,
    steps_within,
    take_step,
)
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    all_products,
    load_rows,
    row_products,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.score_mod import (
    RowTerms,
    dropout_stream,
    load_for_head,
    load_staged,
    pull_back,
    through_cap,
    weights_of,
)
from pullback.ops.attention.common.seqlen_info import open_matrices
from pullback.ops.attention.common.softmax import store_row_terms
from pullback.ops.attention.triton.block_sparse import is_first_part, is_part
from pullback.ops.block_layout.schedule_device import last_of, tile_of


class Saved(NamedTuple):
    """The forward's results, and their cotangents."""

    out: Matrices
    statistics: Matrices
    dout: Matrices
    dlse: Matrices | None


class PairGradients(NamedTuple):
    stored: tuple[Matrices, ...]
    summed: tuple[Sums, ...]
    added: tuple[Matrices, ...]  # plain fp32 sums, because a layout's tiles have no fragment order


@triton.jit
def terms_of_rows(
    problem: Problem, saved: Saved, index: tl.tuple, query: tl.tensor, present: tl.tensor, dout: tl.tuple
) -> RowTerms:
    queries = rows_from(query, present.shape[0])
    # An absent row's largest score is +inf, which makes all its weights 0.
    largest = tl.load(row_pointers(saved.statistics, index, 0, queries), present, other=float("inf"))
    log_total = tl.load(row_pointers(saved.statistics, index, 1, queries), present, other=0)
    delta = row_products(load_rows(saved.out, index, query, present, problem.v_size), dout, problem.tf32)
    if saved.dlse is not None:
        delta -= tl.load(row_pointers(saved.dlse, index, 0, queries), present, other=0)
    empty = log_total == HIDDEN
    return RowTerms(largest, tl.where(empty, 0.0, log_total * LOG2_E), tl.where(empty, 0.0, delta))


@triton.jit
def _sink_gradients(problem: Problem, index: tl.tuple, terms: RowTerms) -> tl.tensor:
    """Each row's. A sink is a score whose value is 0."""
    if problem.sinks is None:
        return tl.zeros_like(terms.delta)
    else:
        return -weights_of(load_for_head(problem.sinks, index), terms.largest, terms.log2_total) * terms.delta


@triton.jit
def _row_gradients(
    problem: Problem, saved: Saved, index: tl.tuple, queries: tl.tensor, present: tl.tensor, terms: RowTerms
) -> tl.tensor:
    """Of a bias on a whole row. Moving the row and its sink together would change only the log-sum-exp."""
    drows = -_sink_gradients(problem, index, terms)
    if saved.dlse is not None:
        log_total = tl.load(row_pointers(saved.statistics, index, 1, queries), present, other=HIDDEN)
        drows += tl.load(row_pointers(saved.dlse, index, 0, queries), log_total != HIDDEN, other=0)
    return drows


@triton.jit(do_not_specialize=["interleaved"])
def queries_kernel(
    problem: Problem,
    saved: Saved,
    dq: Matrices,
    parts: tl.tuple,
    dbiases: PairGradients,
    drows: Matrices | None,
    dsinks: Matrices | None,
    row_terms: Matrices,
    interleaved: tl.tensor,
    HOISTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    indices, owner, _split = own_tiles(
        problem, problem.sizes, problem.queries, interleaved, TILES.queries, TILES.matrices, BY_KEY=False
    )
    indices, extent = open_matrices(problem, indices)
    starts = own_starts(problem, indices[0], owner, TILES.queries)
    if (problem.packing is not None or problem.schedule is not None) and starts[0] >= extent.queries:
        return
    query = tile_of(starts, TILES.queries)
    queries, shape = rows_from(query, TILES.queries), (problem.queries, problem.keys)

    stationary = ()
    for m in tl.static_range(len(indices)):
        present = queries < tl.where(is_repeat(indices, m), 0, extent.queries)
        q = load_rows(problem.q, indices[m], query, present, problem.qk_size)
        dout = load_rows(saved.dout, indices[m], query, present, problem.v_size)
        stationary += ((q, dout, terms_of_rows(problem, saved, indices[m], query, present, dout)),)
    streams = [dropout_stream(problem, index) for index in indices]
    # To skip the padding, a stored gradient would have to be zeroed first, which costs more.
    reach = reach_of_queries(problem, indices, extent, owner, starts, TILES, SKIP_PADDING=len(dbiases.stored) == 0)
    steps = steps_within(problem, indices[0], owner, reach, TILES.keys)
    dqs = [zero_rows(TILES.queries, problem.qk_size) for _ in indices]

    for passed in tl.range(steps.start, steps.end, TILES.keys, disable_licm=not HOISTS):
        step = take_step(problem, indices[0], owner, reach, steps, passed, TILES.keys)
        key, on_edge = tile_of(step.starts, TILES.keys), last_of(step.starts, TILES.keys) >= reach.edge_key
        advanced, all_dscores = (), ()
        for m in tl.static_range(len(indices)):
            q, dout = stationary[m][:2]
            terms = RowTerms(*stationary[m][2])  # a tuple that grows forgets its members' field names
            place = Place(indices[m], extent, query, step.starts, step, on_edge)
            k, v = load_keys(problem, indices[m], extent, key, on_edge, TILES.keys)

            # If the shared bias were loaded after the first matrix's products, Triton would lay that one's scores out
            # otherwise than the rest, and compute them twice to add them up.
            staged = load_staged(problem, place, TILES, BY_KEY=False)
            products, dweights = all_products(q, k, problem.tf32), all_products(dout, v, problem.tf32)
            dscores = pull_back(products, dweights, staged, terms, problem, place, streams[m], TILES, BY_KEY=False)[1]
            advanced += (add_weighted(dqs[m], through_cap(dscores, products, problem), k, problem.tf32),)
            all_dscores += (dscores,)
        dqs = advanced

        # A program has several matrices only along an axis that every pair bias shares.
        dpair = all_dscores[0]
        for m in tl.static_range(1, len(indices)):
            dpair += all_dscores[m]
        for n in tl.static_range(len(dbiases.stored)):
            store_tile(dbiases.stored[n], indices[0], query, key, shape, dpair)
        for n in tl.static_range(len(dbiases.summed)):
            add_to_sums(dbiases.summed[n], indices[0], (query, key), dpair, indices[0][1] // TILES.matrices)
        for n in tl.static_range(len(dbiases.added)):
            pointers = tile_pointers(dbiases.added[n], indices[0], query, key, TILES.queries, TILES.keys)
            inside = tile_inside(dbiases.added[n], query, key, shape, TILES.queries, TILES.keys)
            tl.atomic_add(pointers, dpair, inside, sem="relaxed")

    for m in tl.static_range(len(indices)):
        if not is_repeat(indices, m):
            present, terms = queries < extent.queries, RowTerms(*stationary[m][2])
            scaled = scale_rows(dqs[m], problem.scale)
            if len(parts) > 0 and is_part(problem, indices[m], owner):
                store_rows(parts[0], (owner,) + indices[m], 0, present, scaled, problem.qk_size)
            else:
                store_rows(dq, indices[m], query, present, scaled, problem.qk_size)
            store_row_terms(row_terms, problem, indices[m], extent, queries, terms)
            if drows is not None:
                gradients = _row_gradients(problem, saved, indices[m], queries, present, terms)
                tl.store(row_pointers(drows, indices[m], 0, queries), gradients, present)
            if dsinks is not None:
                dsink = tl.sum(_sink_gradients(problem, indices[m], terms))
                tl.store(row_pointers(dsinks, indices[m], 0, owner), dsink, is_first_part(problem, indices[m], owner))
