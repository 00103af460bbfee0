"""The backward's launches.

bwd_dq and bwd_dkdv each compute the scores again. That is seven GEMMs where a single pass needs five, but dq needs no
atomics, fp32 copy, zeroing or cast, and it measures faster: Hopper's L2 takes atomic additions at under 3 TB/s, and a
shared bias's gradient competes for that. dq, dk and dv are also deterministic.
"""

from itertools import chain, repeat

import torch
from torch import Tensor

from pullback.device_lib.matrices import Matrices
from pullback.ops.attention.call import Gradients
from pullback.ops.attention.common.bias_gradients import BiasGradients, reduce_into, sort_bias_gradients
from pullback.ops.attention.common.bias_layout import Sums, new_sums, stage, unstage
from pullback.ops.attention.common.block_mask import list_tiles
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.relative_bias import stage_table, zero_diagonals
from pullback.ops.attention.common.softmax import Saved, empty_lse_delta
from pullback.ops.attention.triton.block_sparse import add_parts, empty_parts, schedule_layout
from pullback.ops.attention.triton.bwd_dbias import sum_diagonals_in_order, sum_in_order
from pullback.ops.attention.triton.bwd_dkdv import pullback_attn_bwd_dkdv
from pullback.ops.attention.triton.bwd_dq import PairGradients, pullback_attn_bwd_dq
from pullback.ops.attention.triton.heuristics import Config, Configs
from pullback.ops.attention.triton.key_compaction import compacted
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import opaque


def backward(setup: Setup, saved: Saved, gradients: Gradients, configs: Configs) -> None:
    dbiases = sort_bias_gradients(gradients.biases, setup)
    heights = configs.bwd_dq.block_m, configs.bwd_dkdv.block_n
    to_stage, summed = [*filter(setup.stages, setup.call.biases)], [] if setup.traits.block else dbiases.atomic
    sums = tuple(new_sums(dbias, setup, zeroed=number >= len(to_stage)) for number, dbias in enumerate(summed))
    staged = [
        stage(bias, setup, *heights, zeroing=own)
        for bias, own in zip(to_stage, chain(sums, repeat(None)), strict=False)
    ]
    table, reversed_table = stage_table(setup, with_reverse=True)
    problem = compacted(setup.problem([upright for upright, _ in staged], table), setup)
    lse_delta = empty_lse_delta(setup)
    _launch_dq(problem, saved, lse_delta, gradients, dbiases, sums, setup, configs.bwd_dq)
    for dbias in dbiases.ordered:
        sum_in_order(problem, saved.dout, lse_delta, dbias, setup, configs.bwd_dbias)
    if gradients.table is not None and setup.is_deterministic:
        sum_diagonals_in_order(problem, saved.dout, lse_delta, gradients.table, setup, configs.bwd_dbias)
    problem = problem._replace(staged_biases=tuple(transposed for _, transposed in staged), table=reversed_table)
    _launch_dkdv(problem, saved.dout, lse_delta, gradients, dbiases.by_key, setup, configs.bwd_dkdv)


def _launch_dq(
    problem: Problem,
    saved: Saved,
    lse_delta: Matrices,
    gradients: Gradients,
    dbiases: BiasGradients,
    sums: tuple[Sums, ...],
    setup: Setup,
    config: Config,
) -> None:
    call, axes = setup.call, setup.axes
    if call.has_window or call.mask_bits or call.is_varlen or setup.traits.block:
        for dbias in dbiases.stored:
            dbias.zero_()  # some tiles are skipped
    summed, added = dbiases.atomic[: len(sums)], dbiases.atomic[len(sums) :]
    totals = [setup.buffer(dbias.shape, torch.float32, zeroed=True) for dbias in added]
    stored = tuple(map(axes.matrices, dbiases.stored))
    dtables = [] if gradients.table is None or setup.is_deterministic else [gradients.table]
    diagonals = [zero_diagonals(dtable, dtable.shape[:-2], setup) for dtable in dtables]
    dpairs = PairGradients(stored, sums, *(tuple(map(axes.matrices, own)) for own in (totals, diagonals)))

    problem, work = schedule_layout(
        problem._replace(tile_lists=list_tiles(setup, config.shape)), setup, config, problem.queries
    )
    dsinks = [] if gradients.sinks is None else [gradients.sinks]
    row_sums = _terms_of_sum(setup, 1, problem.queries) if dbiases.by_row else None
    sink_sums = _terms_of_sum(setup, 1, work.each) if dsinks else None
    terms = (None if own is None else axes.matrices(own) for own in (row_sums, sink_sums))
    dq, parts = axes.of_queries(axes.rows(gradients.q)), empty_parts(work, setup, (work.tile, call.q.shape[-1]))
    programs = work.programs(config, axes.sizes)
    # The widest heads leave no registers for the mainloop's invariants.
    hoists = not (current_gpu().is_hopper and call.q.shape[-1] > 192)
    arguments = (problem, saved, dq, parts, dpairs, *terms, lse_delta, setup.interleaved(programs, work.each))
    launch(pullback_attn_bwd_dq, programs, *arguments, hoists, config, **config.options)
    if parts:
        add_parts(problem, parts, (dq,), work, setup)
    for own, dbias in zip(sums, summed, strict=True):
        unstage(own, dbias, setup)
    for total, dbias in zip(totals, added, strict=True):
        dbias.copy_(total)
    for total, dtable in zip(diagonals, dtables, strict=True):
        opaque(reduce_into, dtable, total, call)
    for dbias in dbiases.by_row:
        opaque(reduce_into, dbias, row_sums, call, True)
    for gradient in dsinks:
        opaque(reduce_into, gradient, sink_sums, call)


def _launch_dkdv(
    problem: Problem,
    dout: Matrices,
    lse_delta: Matrices,
    gradients: Gradients,
    dbiases: list[Tensor],
    setup: Setup,
    config: Config,
) -> None:
    axes = setup.axes
    if setup.compacts:
        gradients.k.zero_()
        gradients.v.zero_()
    problem, kv_sizes = problem._replace(tile_lists=list_tiles(setup, config.shape, by_key=True)), (1, *axes.sizes[1:])
    problem, work = schedule_layout(problem, setup, config, problem.keys, by_key=True)
    key_sums = _terms_of_sum(setup, work.most_parts, problem.keys) if dbiases else None
    dk, dv = (axes.of_keys(axes.rows(gradient)) for gradient in (gradients.k, gradients.v))
    parts = empty_parts(work, setup, *((work.tile, gradient.shape[-1]) for gradient in (gradients.k, gradients.v)))

    programs = work.programs(config, kv_sizes)
    for gives in ("dk", "dv") if config.apart else ("both",):
        results = (dk, dv, None if key_sums is None or gives == "dv" else axes.matrices(key_sums), parts)
        arguments = (problem, kv_sizes, dout, lse_delta, *results, setup.interleaved(programs, work.each), gives)
        launch(pullback_attn_bwd_dkdv, programs, *arguments, config, **config.options)
    if parts:
        add_parts(problem, parts, (dk, dv), work, setup)
    for dbias in dbiases:
        opaque(reduce_into, dbias, key_sums, setup.call)


def _terms_of_sum(setup: Setup, rows: int, columns: int) -> Tensor:
    """What each matrix adds to a gradient."""
    has_gaps = setup.call.is_varlen or setup.compacts or setup.traits.block > 0
    return setup.buffer((*setup.call.shape[:-2], rows, columns), torch.float32, zeroed=has_gaps)
