"""The forward pass.

    out = softmax(scores) @ v

A program owns one tile of queries in each of a few matrices, and walks the keys. For each row it keeps the largest
score so far, the total of exp(score - largest) and the weighted sum of values, and rescales them as the largest moves.
"""

import triton
import triton.language as tl

from pullback.ops.attention.call import Call, Outputs
from pullback.ops.attention.fragments import stage
from pullback.ops.attention.heads import add_weighted, all_products, load_rows, scale_rows, store_rows, zero_rows
from pullback.ops.attention.problem import Problem, set_up
from pullback.ops.attention.scores import Place, drop, dropout_gain, dropout_stream, exp_below, scores_from
from pullback.ops.attention.tiles import Plan
from pullback.ops.attention.visit import keys_to_walk, load_keys, own_tiles
from pullback.runtime.matrices import Matrices, row_pointers
from pullback.runtime.script import Script, scripted

# Starting from the lowest float, not -inf, spares a row with no key yet the NaN of -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def forward_kernel(problem: Problem, out: Matrices, statistics: Matrices, TILES: tl.constexpr) -> None:
    # Under a causal mask the last queries take longest, so they start first.
    indices, query = own_tiles(problem.sizes, problem.queries, TILES.queries, TILES.matrices, problem.causal)
    queries = query + tl.arange(0, TILES.queries)
    present = queries < problem.queries

    qs = [load_rows(problem.q, index, query, present, problem.qk_size) for index in indices]
    streams = [dropout_stream(problem, index) for index in indices]
    edge_key, end = keys_to_walk(problem, indices, query, TILES.queries, SKIP_PADDING=True)
    lowest = tl.full([TILES.queries], LOWEST, tl.float32)
    states = [(lowest, tl.zeros_like(lowest), zero_rows(TILES.queries, problem.v_size)) for _ in indices]

    for key in range(0, end, TILES.keys):
        advanced = ()
        for m in tl.static_range(len(indices)):
            largest, total, values = states[m]
            place = Place(indices[m], query, key, edge_key)
            k, v = load_keys(problem, indices[m], key, edge_key, TILES.keys)

            scores = scores_from(all_products(qs[m], k, problem.tf32), problem, place, TILES, BY_KEY=False)
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights = exp_below(scores, new_largest[:, None])
            decay = exp_below(largest, new_largest)
            total = total * decay + tl.sum(weights, 1)
            weights = drop(weights, problem, place, streams[m], TILES, BY_KEY=False)
            values = add_weighted(scale_rows(values, decay[:, None]), weights, v, problem.tf32)
            advanced += ((new_largest, total, values),)
        states = advanced

    for m in tl.static_range(len(indices)):
        largest, total, values = states[m]
        factor = dropout_gain(problem) / tl.where(total == 0, 1.0, total)
        store_rows(out, indices[m], query, present, scale_rows(values, factor[:, None]), problem.v_size)
        tl.store(row_pointers(statistics, indices[m], 0, queries), largest, present)
        tl.store(row_pointers(statistics, indices[m], 1, queries), tl.log(total), present)


@scripted
def forward(script: Script, call: Call, outputs: Outputs, plan: Plan | None = None) -> None:
    setup = set_up(script, call, plan)
    axes, tiles = setup.axes, setup.plan.forward
    problem = setup.problem([stage(bias, setup, tiles.queries)[0] for bias in call.biases if setup.stages(bias)])
    out, statistics = axes.rows(outputs.out), axes.matrices(outputs.statistics)
    programs = tiles.programs(axes.sizes, problem.queries, tiles.queries)
    script.launch(forward_kernel, programs, problem, out, statistics, tiles, **tiles.options)
