"""The forward pass.

    out = softmax(scores) @ v

A program owns one tile of queries in each of a few matrices, and walks the keys. For each row it keeps the largest
score so far, the total of exp(score - largest) and the weighted sum of values, and rescales them as the largest moves.

Decoding has few queries. Then a tile takes its rows from all the heads of a group, so that their keys are read once;
and where programs are still too few, each walk is cut into *splits* (see `splits.py`).
"""

import triton
import triton.language as tl

from pullback.device_lib.exponentials import HIDDEN, LOWEST, exp_below
from pullback.device_lib.matrices import BROADCAST, Matrices, row_pointers, rows_from
from pullback.ops.attention.call import Call, Outputs
from pullback.ops.attention.common.bias_layout import stage
from pullback.ops.attention.common.block_info import (
    Place,
    load_keys,
    own_starts,
    own_tiles,
    reach_of_queries,
    share_of,
    steps_within,
    take_step,
)
from pullback.ops.attention.common.block_mask import list_tiles
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    all_products,
    load_rows,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.params import Problem, set_up
from pullback.ops.attention.common.score_mod import (
    drop,
    dropout_gain,
    dropout_stream,
    load_for_head,
    load_staged,
    scores_from,
)
from pullback.ops.attention.common.seqlen_info import open_matrices
from pullback.ops.attention.sm90 import heuristics as hopper_tiles
from pullback.ops.attention.triton.block_sparse import empty_parts, is_first_part, is_part, merge_parts, walk_layout
from pullback.ops.attention.triton.fwd_combine import combine, empty_partials
from pullback.ops.attention.triton.heuristics import Plan, splits_for
from pullback.ops.attention.triton.key_compaction import compacted
from pullback.ops.block_layout.schedule_device import last_of, tile_of
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch


@triton.jit
def _first_state(problem: Problem, index: tl.tuple, takes_sink: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    largest, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if problem.sinks is not None:
        sink = tl.where(takes_sink, load_for_head(problem.sinks, index), HIDDEN)
        largest = tl.maximum(largest, sink)
        total = exp_below(sink, largest)
    return largest, total, zero_rows(ROWS, problem.v_size)


@triton.jit
def _store(
    problem: Problem,
    out: Matrices,
    statistics: Matrices,
    index: tl.tuple,
    query: tl.tensor,
    present: tl.tensor,
    state: tl.tuple,
) -> None:
    largest, total, values = state
    queries, factor = rows_from(query, present.shape[0]), dropout_gain(problem) / tl.where(total == 0, 1.0, total)
    store_rows(out, index, query, present, scale_rows(values, factor[:, None]), problem.v_size)
    tl.store(row_pointers(statistics, index, 0, queries), largest, present)
    tl.store(row_pointers(statistics, index, 1, queries), tl.log(total), present)


@triton.jit(do_not_specialize=["interleaved", "splits"])
def forward_kernel(
    problem: Problem,
    sizes: tl.tuple,
    out: Matrices,
    statistics: Matrices,
    parts: tl.tuple,
    interleaved: tl.tensor,
    splits: tl.tensor | None,
    WHOLE_GROUP: tl.constexpr,
    HOISTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = problem.sizes[0] * problem.queries if WHOLE_GROUP else problem.queries
    indices, owner, split = own_tiles(problem, sizes, rows, interleaved, TILES.queries, TILES.matrices, BY_KEY=False)
    indices, extent = open_matrices(problem, indices)
    starts = own_starts(problem, indices[0], owner, TILES.queries)
    query = tile_of(starts, TILES.queries)
    if WHOLE_GROUP:
        own_rows = tl.minimum(query + tl.arange(0, TILES.queries), rows - 1)  # the last repeats, harmlessly
        indices = ((own_rows // problem.queries,) + indices[0][1:],)
        owner, starts, query = 0, (0,), own_rows % problem.queries
    if (problem.packing is not None or problem.schedule is not None) and starts[0] >= extent.queries:
        return
    queries = rows_from(query, TILES.queries)
    present = queries < extent.queries

    qs = [load_rows(problem.q, index, query, present, problem.qk_size) for index in indices]
    streams = [dropout_stream(problem, index) for index in indices]
    takes_sink = (split == 0) & is_first_part(problem, indices[0], owner)
    states = [_first_state(problem, index, takes_sink, TILES.queries) for index in indices]
    reach = reach_of_queries(problem, indices, extent, owner, starts, TILES, SKIP_PADDING=True)
    steps = steps_within(problem, indices[0], owner, reach, TILES.keys)
    if splits is not None:
        steps = share_of(steps, split, splits, TILES.keys)

    for passed in tl.range(steps.start, steps.end, TILES.keys, disable_licm=not HOISTS):
        step = take_step(problem, indices[0], owner, reach, steps, passed, TILES.keys)
        key, on_edge = tile_of(step.starts, TILES.keys), last_of(step.starts, TILES.keys) >= reach.edge_key
        advanced = ()
        for m in tl.static_range(len(indices)):
            largest, total, values = states[m]
            place = Place(indices[m], extent, query, step.starts, step, on_edge)
            k, v = load_keys(problem, indices[m], extent, key, on_edge, TILES.keys)

            products, staged = all_products(qs[m], k, problem.tf32), load_staged(problem, place, TILES, BY_KEY=False)
            scores = scores_from(products, staged, problem, place, TILES, BY_KEY=False)
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights = exp_below(scores, new_largest[:, None])
            decay = exp_below(largest, new_largest)
            total = total * decay + tl.sum(weights, 1)
            weights = drop(weights, problem, place, streams[m], TILES, BY_KEY=False)
            values = add_weighted(scale_rows(values, decay[:, None]), weights, v, problem.tf32)
            advanced += ((new_largest, total, values),)
        states = advanced

    for m in tl.static_range(len(indices)):
        if len(parts) > 0 and is_part(problem, indices[m], owner):
            _store(problem, parts[0], parts[1], (owner,) + indices[m], 0, present, states[m])
        else:
            index = indices[m] if splits is None else (split,) + indices[m]
            _store(problem, out, statistics, index, query, present, states[m])


def forward(call: Call, outputs: Outputs, plan: Plan | None) -> None:
    setup = set_up(call, plan)
    if plan is None and (on_hopper := hopper_tiles.tiles_for(setup, "forward", outputs.out)):
        from pullback.ops.attention.sm90 import backend as passes

        passes.forward(setup, outputs, on_hopper)
        return
    axes, tiles = setup.axes, setup.plan.forward
    problem = setup.problem([stage(bias, setup, tiles.queries)[0] for bias in call.biases if setup.stages(bias)])
    problem, sizes, rows = compacted(problem, setup), axes.sizes, problem.queries
    whole_group = setup.traits.decoded_rows > rows
    if whole_group:
        sizes, rows = (1, *sizes[1:]), sizes[0] * rows
        problem = problem._replace(biases=problem.biases + problem.key_biases, key_biases=())
    if not whole_group or all(bits.batch[0] is BROADCAST for bits in problem.bits):
        problem = problem._replace(tile_lists=list_tiles(setup, tiles))

    problem, work = walk_layout(problem, setup, tiles, rows)
    parts = empty_parts(work, setup, (work.tile, call.v.shape[-1]), (2, work.tile))
    programs = tiles.programs(sizes, work.each)
    splits = 1 if setup.traits.block else splits_for(programs, problem.queries, problem.keys, tiles, current_gpu())
    targets = outputs if splits == 1 else empty_partials(outputs, splits, setup)
    out = axes.of_queries(axes.rows(targets.out) if splits == 1 else axes.stacked(targets.out))
    statistics = axes.by_query((axes.matrices if splits == 1 else axes.stacked)(targets.statistics))
    schedule = setup.interleaved(programs, work.each), splits if splits > 1 else None
    hoists = not current_gpu().is_hopper  # there, the mainloop's invariants cost more in registers than they save
    arguments = (problem, sizes, out, statistics, parts, *schedule, whole_group, hoists, tiles)
    launch(forward_kernel, programs * splits, *arguments, **tiles.options)
    if splits > 1:
        combine(targets, outputs, setup)
    if parts:
        merge_parts(problem, parts, out, statistics, work, setup)
