"""The forward pass.

    out = softmax(scores) @ v

A program keeps one tile of queries in each matrix of a batch group, and streams the keys through an online softmax:
each row has a running max, a sum of exp(score - max) and a weighted sum of values, rescaled as the max moves.

Decoding has few queries. Then a tile takes its rows from all the heads that share a key head, so that their keys are
read once. Where programs are still too few, split-KV cuts each mainloop, and `fwd_combine.py` joins the results.
"""

import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOWEST, NEG_INF, exp_below
from pullback.device_lib.matrices import BROADCAST, Matrices, row_pointers, rows_from
from pullback.ops.attention.call import Outputs
from pullback.ops.attention.common.bias_layout import stage
from pullback.ops.attention.common.block_info import (
    TileCoord,
    key_range,
    load_keys,
    mainloop_over,
    own_work,
    queries_of_work,
    split_of,
    starts_of_work,
    take_step,
)
from pullback.ops.attention.common.block_mask import list_tiles
from pullback.ops.attention.common.dropout import drop, dropout_gain, dropout_rng
from pullback.ops.attention.common.head_tiles import (
    add_weighted,
    dot_transposed,
    load_rows,
    scale_rows,
    store_rows,
    zero_rows,
)
from pullback.ops.attention.common.mask import apply_mask
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.relative_bias import stage_table
from pullback.ops.attention.common.residual import store_residual
from pullback.ops.attention.common.score_mod import apply_score_mod, load_for_head, load_staged
from pullback.ops.attention.common.seqlen_info import load_seqlens
from pullback.ops.attention.common.softmax import online_softmax
from pullback.ops.attention.triton.block_sparse import (
    combine_parts,
    empty_parts,
    is_first_part,
    is_part,
    schedule_layout,
)
from pullback.ops.attention.triton.fwd_combine import combine, empty_partials
from pullback.ops.attention.triton.heuristics import Config, splits_for
from pullback.ops.attention.triton.key_compaction import compacted
from pullback.ops.block_layout.schedule_device import last_of, tile_of
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div


@triton.jit
def _first_state(problem: Problem, index: tl.tuple, takes_sink: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    row_max, row_sum = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if problem.sinks is not None:
        sink = tl.where(takes_sink, load_for_head(problem.sinks, index), NEG_INF)
        row_max = tl.maximum(row_max, sink)
        row_sum = exp_below(sink, row_max)
    return row_max, row_sum, zero_rows(ROWS, problem.v_size)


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
    row_max, row_sum, values = state
    queries = rows_from(query, present.shape[0])
    factor = dropout_gain(problem.dropout) / tl.where(row_sum == 0, 1.0, row_sum)
    values = scale_rows(values, factor[:, None])
    store_rows(out, index, query, present, values, problem.v_size)
    if problem.keeps_residual:
        store_residual(out, statistics, index, queries, present, values, problem.v_size)
    tl.store(row_pointers(statistics, index, 0, queries), row_max, present)
    tl.store(row_pointers(statistics, index, 1, queries), tl.log(row_sum), present)


@triton.jit(do_not_specialize=["interleaved", "splits"])
def pullback_attn_fwd(
    problem: Problem,
    sizes: tl.tuple,
    out: Matrices,
    statistics: Matrices,
    parts: tl.tuple,
    interleaved: tl.tensor,
    splits: tl.tensor | None,
    PACK_GQA: tl.constexpr,
    HOISTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    rows = problem.sizes[0] * problem.queries if PACK_GQA else problem.queries
    indices, work_id, split = own_work(problem, sizes, rows, interleaved, CONFIG.block_m, CONFIG.matrices, BY_KEY=False)
    indices, seqlen = load_seqlens(problem, indices)
    starts = starts_of_work(problem, indices[0], work_id, CONFIG.block_m)
    indices, query = queries_of_work(problem, indices, starts, CONFIG.block_m)
    if PACK_GQA:
        own_rows = tl.minimum(query + tl.arange(0, CONFIG.block_m), rows - 1)  # the last repeats, harmlessly
        indices = ((own_rows // problem.queries,) + indices[0][1:],)
        work_id, starts, query = 0, (0,), own_rows % problem.queries
    if (problem.varlen is not None or problem.schedule is not None) and starts[0] >= seqlen.queries:
        return
    queries = rows_from(query, CONFIG.block_m)
    present = queries < seqlen.queries

    qs = [load_rows(problem.q, index, query, present, problem.qk_size) for index in indices]
    rngs = [dropout_rng(problem, index) for index in indices]
    takes_sink = (split == 0) & is_first_part(problem, indices[0], work_id)
    states = [_first_state(problem, index, takes_sink, CONFIG.block_m) for index in indices]
    block_info = key_range(problem, indices, seqlen, work_id, starts, CONFIG, SKIP_PADDING=True)
    mainloop = mainloop_over(problem, indices[0], work_id, block_info, CONFIG.block_n)
    if splits is not None:
        mainloop = split_of(mainloop, split, splits, CONFIG.block_n)

    for passed in tl.range(mainloop.start, mainloop.end, CONFIG.block_n, disable_licm=not HOISTS):
        step = take_step(problem, indices[0], work_id, block_info, mainloop, passed, CONFIG.block_n)
        key, on_edge = tile_of(step.starts, CONFIG.block_n), last_of(step.starts, CONFIG.block_n) >= block_info.edge_key
        advanced = ()
        for m in tl.static_range(len(indices)):
            row_max, row_sum, values = states[m]
            coord = TileCoord(indices[m], seqlen, query, step.starts, step, on_edge)
            k, v = load_keys(problem, indices[m], seqlen, key, on_edge, CONFIG.block_n)

            qk, staged = dot_transposed(qs[m], k, problem.precision), load_staged(problem, coord, CONFIG, BY_KEY=False)
            scores = apply_score_mod(qk, staged, problem, coord, CONFIG, BY_KEY=False)
            scores = apply_mask(scores, problem, coord, CONFIG, BY_KEY=False)
            new_max, weights, rescale = online_softmax(scores, row_max)
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            weights = drop(weights, problem, coord, rngs[m], CONFIG, BY_KEY=False)
            values = add_weighted(scale_rows(values, rescale[:, None]), weights, v, problem.precision)
            advanced += ((new_max, row_sum, values),)
        states = advanced

    for m in tl.static_range(len(indices)):
        if len(parts) > 0 and is_part(problem, indices[m], work_id):
            _store(problem, parts[0], parts[1], (work_id,) + indices[m], 0, present, states[m])
        else:
            index = indices[m] if splits is None else (split,) + indices[m]
            _store(problem, out, statistics, index, query, present, states[m])


def _rows_of(setup: Setup) -> tuple[bool, tuple[int, ...], int]:
    """Whether a tile packs the heads of a GQA group; and the batch sizes and rows that programs then divide."""
    sizes, queries = setup.axes.sizes, setup.call.shape[-2]
    return (
        (True, (1, *sizes[1:]), sizes[0] * queries) if setup.traits.decoded_rows > queries else (False, sizes, queries)
    )


def splits_of(setup: Setup, config: Config) -> int:
    """For split-KV. A layout's schedule splits its own mainloops."""
    if setup.traits.block:
        return 1
    (_, sizes, rows), (queries, keys) = _rows_of(setup), setup.call.shape[-2:]
    return splits_for(config.programs(sizes, ceil_div(rows, config.block_m)), queries, keys, config, current_gpu())


def forward(setup: Setup, outputs: Outputs, config: Config) -> None:
    call, axes = setup.call, setup.axes
    staged = [stage(bias, setup, config.block_m)[0] for bias in call.biases if setup.stages(bias)]
    problem = setup.problem(staged, stage_table(setup)[0])
    problem, (pack_gqa, sizes, rows) = compacted(problem, setup), _rows_of(setup)
    if pack_gqa:
        problem = problem.for_packed_heads()
    if not pack_gqa or all(bits.batch[0] is BROADCAST for bits in problem.mask_bits):
        problem = problem._replace(tile_lists=list_tiles(setup, config.shape))

    problem, work = schedule_layout(problem, setup, config, rows)
    parts = empty_parts(work, setup, (work.tile, call.v.shape[-1]), (2, work.tile))
    programs, splits = work.programs(config, sizes), splits_of(setup, config)
    targets = outputs if splits == 1 else empty_partials(outputs, splits, setup)
    out = axes.of_queries(axes.rows(targets.out) if splits == 1 else axes.stacked(targets.out))
    statistics = axes.by_query((axes.matrices if splits == 1 else axes.stacked)(targets.statistics))
    order = setup.interleaved(programs, work.each), splits if splits > 1 else None
    # On Hopper the mainloop's invariants cost more in registers than they save, unless they include q's planes.
    hoists = config.bf16x6 or not current_gpu().is_hopper
    arguments = (problem, sizes, out, statistics, parts, *order, pack_gqa, hoists, config)
    launch(pullback_attn_fwd, programs * splits, *arguments, **config.options)
    if splits > 1:
        combine(targets, outputs, setup)
    if parts:
        combine_parts(problem, parts, out, statistics, work, setup)
