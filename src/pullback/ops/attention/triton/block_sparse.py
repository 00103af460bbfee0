"""Attention under a layout or a selection: each kernel's schedule, and combining the parts of split mainloops.

Gradients are added. The forward's parts are weighed by their row sums, as in `fwd_combine.py`. A program takes a few
rows of a tile, and adds the parts in order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOWEST
from pullback.device_lib.matrices import Matrices, row_pointers, store_tile
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.residual import store_residual
from pullback.ops.attention.common.seqlen_info import load_seqlens
from pullback.ops.attention.triton.heuristics import Config
from pullback.ops.block_layout import selection_schedule as selected
from pullback.ops.block_layout.schedule import Tiling, build_schedule, most_steps_for
from pullback.ops.block_layout.schedule_device import (
    COMBINED_ROWS,
    PART,
    PARTS,
    Schedule,
    field_of,
    load_part,
    own_combine,
    schedule_from,
    total_of_parts,
)
from pullback.ops.block_layout.selection import as_blocks
from pullback.ops.block_layout.structure import Structure
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import fixed, opaque
from pullback.runtime.sizes import ceil_div, next_power_of_two


class Work(NamedTuple):
    """What a launcher needs to know of one kernel's work tiles, with or without a layout."""

    by_key: bool
    tile: int
    each: int  # how many a matrix has
    parts: int = 0  # how many of them may be parts
    most_parts: int = 1  # of one tile
    heads: int = 1  # in a tile

    def programs(self, config: Config, sizes: Sequence[int]) -> int:
        return config.programs(sizes if self.heads == 1 else (ceil_div(sizes[0], self.heads), *sizes[1:]), self.each)


def schedule_layout(
    problem: Problem, setup: Setup, config: Config, length: int, by_key: bool = False
) -> tuple[Problem, Work]:
    call, group = setup.call, setup.axes.sizes[0] if by_key else 1
    tile, step = (config.block_n, config.block_m) if by_key else (config.block_m, config.block_n)
    if call.selection is not None:
        return _schedule_selection(problem, setup, tile, step, by_key)
    if call.layout is None:
        return problem, Work(by_key, tile, ceil_div(length, tile))
    # Varlen sequences each have a diagonal of their own.
    structure, window = call.layout, (None, None) if call.is_varlen and not call.top_left else setup.window
    most_steps = most_steps_for(structure, math.prod(setup.axes.sizes), tile, step, current_gpu())
    if structure.heads == 1:
        most_steps, group = ceil_div(most_steps, group), 1
    tiling = Tiling(by_key, tile, step, most_steps, (problem.queries, problem.keys), window, group)
    tables = structure.tables(setup.call.q.device, build_schedule, tiling.coarsened())
    schedule = schedule_from(tables, setup.axes.matrices(tables.records), structure.block)
    return problem._replace(schedule=schedule), Work(by_key, tile, schedule.each, tables.parts, tables.most_parts)


def _schedule_selection(problem: Problem, setup: Setup, tile: int, step: int, by_key: bool) -> tuple[Problem, Work]:
    call, axes = setup.call, setup.axes
    assert call.selection is not None
    lists, key_blocks, sizes = fixed((call.selection, call.key_blocks, axes.sizes))
    if by_key:
        tiling = selected.Tiling(key_blocks, call.block_size, tile, call.list_rows, step)
        group = sizes[0] if lists.shape[-3] == call.q.shape[-3] else 1
        split = selected.split_for(tuple(lists.shape), group, math.prod(sizes[1:]), tiling, current_gpu())
        records, entries = opaque(selected.schedule_by_key, lists, tiling, split)
        work = Work(True, tile, records.shape[-2], split.room, split.most_parts)
    else:
        tiling = selected.Tiling(key_blocks, call.list_rows, min(tile, call.list_rows), call.block_size, step)
        records, entries = opaque(selected.records_by_query, lists, tiling), lists.contiguous()
        work = Work(False, tile, records.shape[-2], heads=tile if call.by_token else 1)
        problem = problem.for_packed_heads() if call.by_token else problem
    constants = map(tl.constexpr, (max(call.block_size, tile), tiling.streamed, call.by_token))
    length = problem.queries if by_key else problem.keys
    schedule = Schedule(axes.matrices(records), entries, work.each, work.parts, length, *constants)
    return problem._replace(schedule=schedule), work


class _Blocks(NamedTuple):
    stored: Any


def _blocks_of(structure: Structure) -> _Blocks:
    stored = np.zeros((structure.heads, structure.rows, structure.columns), dtype=np.int8)
    stored[tuple(structure.places)] = 1
    return _Blocks(stored)


def stored_blocks(setup: Setup) -> Matrices | None:
    """The layout whole, for bwd_dbias."""
    layout, lists = setup.call.layout, setup.call.selection
    if lists is not None:
        return setup.axes.matrices(opaque(as_blocks, lists, setup.call.key_blocks))
    return None if layout is None else setup.axes.matrices(layout.tables(setup.call.q.device, _blocks_of).stored)


@triton.jit
def part_of(problem: Problem, index: tl.tuple, work_id: tl.tensor) -> tl.tensor:
    return 0 if problem.schedule is None else field_of(problem.schedule, index, work_id, PART)


@triton.jit
def is_first_part(problem: Problem, index: tl.tuple, work_id: tl.tensor) -> tl.tensor:
    return part_of(problem, index, work_id) == 0


@triton.jit
def is_part(problem: Problem, index: tl.tuple, work_id: tl.tensor) -> tl.tensor:
    return field_of(problem.schedule, index, work_id, PARTS) > 1


@triton.jit(do_not_specialize=["count"])
def pullback_attn_bwd_add_parts(
    problem: Problem,
    parts: tl.tuple,
    targets: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    BY_KEY: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, combine = own_combine(problem.schedule, sizes, count, TILE)
    indices, seqlen = load_seqlens(problem, (index,))
    if (combine.parts > 0) & (seqlen.queries > 0):
        for n in tl.static_range(len(parts)):
            shape = (seqlen.keys if BY_KEY else seqlen.queries, problem.v_size if n else problem.qk_size)
            total = total_of_parts(parts[n], index, combine, 0, shape[1], COLUMNS)
            store_tile(targets[n], indices[0], combine.position, 0, shape, total)


@triton.jit(do_not_specialize=["count"])
def pullback_attn_fwd_combine_parts(
    problem: Problem,
    parts: tl.tuple,
    out: Matrices,
    statistics: Matrices,
    count: tl.tensor,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, combine = own_combine(problem.schedule, problem.sizes, count, TILE)
    indices, seqlen = load_seqlens(problem, (index,))
    if combine.parts > 0:
        rows, queries = combine.row + tl.arange(0, COMBINED_ROWS), combine.position + tl.arange(0, COMBINED_ROWS)
        row_max, total = tl.full([COMBINED_ROWS], LOWEST, tl.float32), tl.zeros([COMBINED_ROWS], tl.float32)
        values = tl.zeros([COMBINED_ROWS, COLUMNS], tl.float32)
        for part in tl.range(combine.parts, loop_unroll_factor=4):
            own_max = tl.load(row_pointers(parts[1], (combine.first + part,) + index, 0, rows))
            own_log = tl.load(row_pointers(parts[1], (combine.first + part,) + index, 1, rows))
            own_values = load_part(parts[0], index, combine, part, 0, problem.v_size, COLUMNS)
            new_max = tl.maximum(row_max, own_max)
            rescale, own_total = tl.exp(row_max - new_max), tl.exp(own_max - new_max + own_log)
            row_max, total = new_max, total * rescale + own_total
            values = values * rescale[:, None] + own_values * own_total[:, None]
        values /= tl.where(total == 0, 1.0, total)[:, None]
        store_tile(out, indices[0], combine.position, 0, (seqlen.queries, problem.v_size), values)
        tl.store(row_pointers(statistics, indices[0], 0, queries), row_max, queries < seqlen.queries)
        tl.store(row_pointers(statistics, indices[0], 1, queries), tl.log(total), queries < seqlen.queries)
        if problem.keeps_residual:
            store_residual(out, statistics, indices[0], queries, queries < seqlen.queries, (values,), problem.v_size)


def empty_parts(work: Work, setup: Setup, *shapes: tuple[int, int]) -> tuple[Matrices, ...]:
    """An fp32 matrix of each shape for every part; or nothing, if no mainloop is split."""
    heads = (setup.call.k if work.by_key else setup.call.q).shape[-3]
    stack = (work.parts, *setup.call.shape[:-3], heads)
    buffers = (setup.buffer((*stack, *shape), torch.float32) for shape in shapes if work.parts)
    return tuple(map(setup.axes.stacked, buffers))


def _programs(work: Work, sizes: tuple[int, ...]) -> int:
    return work.tile // int(COMBINED_ROWS.value) * work.parts * math.prod(sizes)


def add_parts(
    problem: Problem, parts: tuple[Matrices, ...], targets: tuple[Matrices, ...], work: Work, setup: Setup
) -> None:
    sizes = (1, *problem.sizes[1:]) if work.by_key else problem.sizes
    columns = next_power_of_two(max(own.pointer.shape[-1] for own in parts))
    arguments = (problem, parts, targets, sizes, work.parts, work.by_key, work.tile, columns)
    launch(pullback_attn_bwd_add_parts, _programs(work, sizes), *arguments)


def combine_parts(
    problem: Problem, parts: tuple[Matrices, ...], out: Matrices, statistics: Matrices, work: Work, setup: Setup
) -> None:
    arguments = (problem, parts, out, statistics, work.parts, work.tile, next_power_of_two(setup.call.v.shape[-1]))
    launch(pullback_attn_fwd_combine_parts, _programs(work, problem.sizes), *arguments)
