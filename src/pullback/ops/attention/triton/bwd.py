"""The backward pass: which kernel gives each gradient.

Two kernels compute the scores again, one owning queries and one owning keys. That is seven products where a single
pass needs five, but dq needs no atomics, fp32 copy, zeroing or cast, and it measures faster.

The gradient of a bias depends on its shape:

    [..., Lq, Lk], one for each matrix   stored by the queries kernel
    [..., Lq, Lk], shared                added atomically by the queries kernel, or in order by the bias kernel
    [..., 1, Lk]                         summed over the queries by the keys kernel
    [..., Lq or 1, 1]                    found by the queries kernel from the row's terms alone
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.device_lib.matrices import Matrices
from pullback.ops.attention.call import Call, Gradients, Outputs, matrix_shape, split_heads
from pullback.ops.attention.common.bias_layout import stage, unstage, zero_sums
from pullback.ops.attention.common.block_mask import list_tiles
from pullback.ops.attention.common.params import Problem, Setup, set_up
from pullback.ops.attention.common.softmax import empty_row_terms
from pullback.ops.attention.sm90 import heuristics as hopper_tiles
from pullback.ops.attention.triton.block_sparse import add_parts, empty_parts, walk_layout
from pullback.ops.attention.triton.bwd_dbias import sum_in_order
from pullback.ops.attention.triton.bwd_dkdv import keys_kernel
from pullback.ops.attention.triton.bwd_dq import PairGradients, Saved, queries_kernel
from pullback.ops.attention.triton.heuristics import Plan
from pullback.ops.attention.triton.key_compaction import compacted
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import opaque


class BiasGradients(NamedTuple):
    """The wanted gradients, sorted as above."""

    stored: list[Tensor]
    atomic: list[Tensor]
    ordered: list[Tensor]
    by_key: list[Tensor]
    by_row: list[Tensor]


def backward(
    call: Call,
    outputs: Outputs,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Gradients,
    plan: Plan | None,
) -> None:
    setup = set_up(call, plan)
    axes, dbiases = setup.axes, _sort(gradients.biases, setup)
    saved = Saved(
        axes.of_queries(axes.rows(outputs.out)),
        axes.by_query(axes.matrices(outputs.statistics)),
        axes.of_queries(axes.rows(dout)),
        None if dlse is None else axes.by_query(axes.matrices(dlse)),
    )
    if plan is None and _on_hopper(saved, gradients, dbiases, setup):
        return
    heights = setup.plan.queries.queries, setup.plan.keys.keys
    staged = [stage(bias, setup, *heights) for bias in call.biases if setup.stages(bias)]
    problem = compacted(setup.problem([upright for upright, _ in staged]), setup)
    row_terms = empty_row_terms(setup)
    _by_queries(problem, saved, row_terms, gradients, dbiases, setup)
    for dbias in dbiases.ordered:
        sum_in_order(problem, saved.dout, row_terms, dbias, setup)
    problem = problem._replace(staged_biases=tuple(transposed for _, transposed in staged))
    _by_keys(problem, saved.dout, row_terms, gradients, dbiases.by_key, setup)


def _on_hopper(saved: Saved, gradients: Gradients, dbiases: BiasGradients, setup: Setup) -> bool:
    """Launch the Hopper kernel for both, if it serves both."""
    by_queries = hopper_tiles.tiles_for(setup, "queries", saved.dout.pointer, gradients.q)
    by_keys = hopper_tiles.tiles_for(setup, "keys", gradients.k, gradients.v)
    if by_queries is None or by_keys is None or dbiases.stored or dbiases.ordered or dbiases.by_row:
        return False
    from pullback.ops.attention.sm90 import backend as passes

    shape = (*setup.call.shape[:-2], 1, setup.call.shape[-1])
    key_sums = setup.buffer(shape, torch.float32, zeroed=True) if dbiases.by_key else None
    passes.backward(setup, saved, gradients, next(iter(dbiases.atomic), None), key_sums, (by_queries, by_keys))
    for dbias in dbiases.by_key:
        opaque(_reduce_into, dbias, key_sums, setup.call)
    return True


def _by_queries(
    problem: Problem, saved: Saved, row_terms: Matrices, gradients: Gradients, dbiases: BiasGradients, setup: Setup
) -> None:
    call, axes, tiles = setup.call, setup.axes, setup.plan.queries
    if call.has_band or call.bits or call.is_packed or setup.traits.block:
        for dbias in dbiases.stored:
            dbias.zero_()  # some tiles are never visited
    summed, added = ([], dbiases.atomic) if setup.traits.block else (dbiases.atomic, [])
    totals = [setup.buffer(dbias.shape, torch.float32, zeroed=True) for dbias in added]
    stored, sums = tuple(map(axes.matrices, dbiases.stored)), tuple(zero_sums(dbias, setup) for dbias in summed)
    dpairs = PairGradients(stored, sums, tuple(map(axes.matrices, totals)))

    problem, work = walk_layout(problem._replace(tile_lists=list_tiles(setup, tiles)), setup, tiles, problem.queries)
    dsinks = [] if gradients.sinks is None else [gradients.sinks]
    row_sums = _terms_of_sum(setup, 1, problem.queries) if dbiases.by_row else None
    sink_sums = _terms_of_sum(setup, 1, work.each) if dsinks else None
    terms = (None if own is None else axes.matrices(own) for own in (row_sums, sink_sums))
    dq, parts = axes.of_queries(axes.rows(gradients.q)), empty_parts(work, setup, (work.tile, call.q.shape[-1]))
    programs = tiles.programs(axes.sizes, work.each)
    # The widest heads leave no registers for the mainloop's invariants.
    hoists = not (current_gpu().is_hopper and call.q.shape[-1] > 192)
    arguments = (problem, saved, dq, parts, dpairs, *terms, row_terms, setup.interleaved(programs, work.each))
    launch(queries_kernel, programs, *arguments, hoists, tiles, **tiles.options)
    if parts:
        add_parts(problem, parts, (dq,), work, setup)
    for own, dbias in zip(sums, summed, strict=True):
        unstage(own, dbias, setup)
    for total, dbias in zip(totals, added, strict=True):
        dbias.copy_(total)
    for dbias in dbiases.by_row:
        opaque(_reduce_into, dbias, row_sums, call, True)
    for gradient in dsinks:
        opaque(_reduce_into, gradient, sink_sums, call)


def _by_keys(
    problem: Problem, dout: Matrices, row_terms: Matrices, gradients: Gradients, dbiases: list[Tensor], setup: Setup
) -> None:
    axes, tiles = setup.axes, setup.plan.keys
    if setup.compacts:
        gradients.k.zero_()
        gradients.v.zero_()
    problem, kv_sizes = problem._replace(tile_lists=list_tiles(setup, tiles, by_key=True)), (1, *axes.sizes[1:])
    problem, work = walk_layout(problem, setup, tiles, problem.keys, by_key=True)
    key_sums = _terms_of_sum(setup, work.most_parts, problem.keys) if dbiases else None
    dk, dv = (axes.of_keys(axes.rows(gradient)) for gradient in (gradients.k, gradients.v))
    parts = empty_parts(work, setup, *((work.tile, gradient.shape[-1]) for gradient in (gradients.k, gradients.v)))
    results = (dk, dv, None if key_sums is None else axes.matrices(key_sums), parts)

    programs = tiles.programs(kv_sizes, work.each)
    arguments = (problem, kv_sizes, dout, row_terms, *results, setup.interleaved(programs, work.each), tiles)
    launch(keys_kernel, programs, *arguments, **tiles.options)
    if parts:
        add_parts(problem, parts, (dk, dv), work, setup)
    for dbias in dbiases:
        opaque(_reduce_into, dbias, key_sums, setup.call)


def _terms_of_sum(setup: Setup, rows: int, columns: int) -> Tensor:
    """What each matrix adds to a gradient."""
    has_gaps = setup.call.is_packed or setup.compacts or setup.traits.block > 0
    return setup.buffer((*setup.call.shape[:-2], rows, columns), torch.float32, zeroed=has_gaps)


def _sort(dbiases: list[Tensor | None], setup: Setup) -> BiasGradients:
    kinds = BiasGradients([], [], [], [], [])
    for dbias in dbiases:
        if dbias is None:
            continue
        queries, keys = matrix_shape(dbias)
        matrices = math.prod(dbias.shape[:-2])
        if keys == 1:
            kinds.by_row.append(dbias)
        elif queries == 1:
            kinds.by_key.append(dbias)
        elif matrices == math.prod(setup.axes.sizes):
            kinds.stored.append(dbias)
        elif setup.can_pad(matrices) and not (setup.call.deterministic or torch.are_deterministic_algorithms_enabled()):
            kinds.atomic.append(dbias)
        else:
            kinds.ordered.append(dbias)
    return kinds


def _reduce_into(gradient: Tensor, terms: Tensor, call: Call, by_row: bool = False) -> None:
    target = split_heads(gradient, call)
    target.copy_(split_heads(terms.mT if by_row else terms, call).sum_to_size(target.shape))
