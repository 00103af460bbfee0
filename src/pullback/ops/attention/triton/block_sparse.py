"""Attention under a layout: each kernel's walks, and merging the results of those that were cut into parts.

Gradients are added. The forward's parts are weighed by their totals, as in `splits.py`. A program owns a few rows of a
tile, and takes the parts in order.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from pullback.device_lib.exponentials import LOWEST
from pullback.device_lib.matrices import Matrices, row_pointers, store_tile
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.seqlen_info import open_matrices
from pullback.ops.attention.triton.heuristics import Tiles
from pullback.ops.block_layout.schedule import Tiling, build_schedule, most_steps_for
from pullback.ops.block_layout.schedule_device import (
    COMBINED_ROWS,
    PART,
    PARTS,
    field_of,
    load_part,
    own_combine,
    schedule_from,
    total_of_parts,
)
from pullback.ops.block_layout.structure import Structure
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, next_power_of_two


class Walk(NamedTuple):
    """What a launcher needs to know of one kernel's walks, with or without a layout."""

    by_key: bool
    tile: int
    each: int  # how many a matrix has
    parts: int = 0  # how many of them may be parts
    most_parts: int = 1  # of one tile


def walk_layout(
    problem: Problem, setup: Setup, tiles: Tiles, length: int, by_key: bool = False
) -> tuple[Problem, Walk]:
    call, group = setup.call, setup.axes.sizes[0] if by_key else 1
    tile, step = (tiles.keys, tiles.queries) if by_key else (tiles.queries, tiles.keys)
    if call.layout is None:
        return problem, Walk(by_key, tile, ceil_div(length, tile))
    # Packed sequences each have a diagonal of their own.
    structure, window = call.layout, (None, None) if call.is_packed and not call.top_left else setup.window
    most_steps = most_steps_for(structure, math.prod(setup.axes.sizes), tile, step, current_gpu())
    if structure.heads == 1:
        most_steps, group = ceil_div(most_steps, group), 1
    cut = Tiling(by_key, tile, step, most_steps, (problem.queries, problem.keys), window, group)
    tables = structure.tables(setup.call.q.device, build_schedule, cut)
    schedule = schedule_from(tables, setup.axes.matrices(tables.records), structure.block)
    return problem._replace(schedule=schedule), Walk(by_key, tile, schedule.each, tables.parts, tables.most_parts)


class _Blocks(NamedTuple):
    stored: Any


def _blocks_of(structure: Structure) -> _Blocks:
    stored = np.zeros((structure.heads, structure.rows, structure.columns), dtype=np.int8)
    stored[tuple(structure.places)] = 1
    return _Blocks(stored)


def stored_blocks(setup: Setup) -> Matrices | None:
    """The layout whole, for the kernel that owns tiles of a bias."""
    layout = setup.call.layout
    return None if layout is None else setup.axes.matrices(layout.tables(setup.call.q.device, _blocks_of).stored)


@triton.jit
def part_of(problem: Problem, index: tl.tuple, owner: tl.tensor) -> tl.tensor:
    return 0 if problem.schedule is None else field_of(problem.schedule, index, owner, PART)


@triton.jit
def is_first_part(problem: Problem, index: tl.tuple, owner: tl.tensor) -> tl.tensor:
    return part_of(problem, index, owner) == 0


@triton.jit
def is_part(problem: Problem, index: tl.tuple, owner: tl.tensor) -> tl.tensor:
    return field_of(problem.schedule, index, owner, PARTS) > 1


@triton.jit(do_not_specialize=["count"])
def add_parts_kernel(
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
    indices, extent = open_matrices(problem, (index,))
    if (combine.parts > 0) & (extent.queries > 0):
        for n in tl.static_range(len(parts)):
            shape = (extent.keys if BY_KEY else extent.queries, problem.v_size if n else problem.qk_size)
            total = total_of_parts(parts[n], index, combine, 0, shape[1], COLUMNS)
            store_tile(targets[n], indices[0], combine.position, 0, shape, total)


@triton.jit(do_not_specialize=["count"])
def merge_parts_kernel(
    problem: Problem,
    parts: tl.tuple,
    out: Matrices,
    statistics: Matrices,
    count: tl.tensor,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, combine = own_combine(problem.schedule, problem.sizes, count, TILE)
    indices, extent = open_matrices(problem, (index,))
    if combine.parts > 0:
        rows, queries = combine.row + tl.arange(0, COMBINED_ROWS), combine.position + tl.arange(0, COMBINED_ROWS)
        largest, total = tl.full([COMBINED_ROWS], LOWEST, tl.float32), tl.zeros([COMBINED_ROWS], tl.float32)
        values = tl.zeros([COMBINED_ROWS, COLUMNS], tl.float32)
        for part in tl.range(combine.parts, loop_unroll_factor=4):
            own_largest = tl.load(row_pointers(parts[1], (combine.first + part,) + index, 0, rows))
            own_log = tl.load(row_pointers(parts[1], (combine.first + part,) + index, 1, rows))
            own_values = load_part(parts[0], index, combine, part, 0, problem.v_size, COLUMNS)
            new_largest = tl.maximum(largest, own_largest)
            decay, own_total = tl.exp(largest - new_largest), tl.exp(own_largest - new_largest + own_log)
            largest, total = new_largest, total * decay + own_total
            values = values * decay[:, None] + own_values * own_total[:, None]
        values /= tl.where(total == 0, 1.0, total)[:, None]
        store_tile(out, indices[0], combine.position, 0, (extent.queries, problem.v_size), values)
        tl.store(row_pointers(statistics, indices[0], 0, queries), largest, queries < extent.queries)
        tl.store(row_pointers(statistics, indices[0], 1, queries), tl.log(total), queries < extent.queries)


def empty_parts(work: Walk, setup: Setup, *shapes: tuple[int, int]) -> tuple[Matrices, ...]:
    """An fp32 matrix of each shape for every part; or nothing, if no walk is cut."""
    heads = (setup.call.k if work.by_key else setup.call.q).shape[-3]
    stack = (work.parts, *setup.call.shape[:-3], heads)
    buffers = (setup.buffer((*stack, *shape), torch.float32) for shape in shapes if work.parts)
    return tuple(map(setup.axes.stacked, buffers))


def _programs(work: Walk, sizes: tuple[int, ...]) -> int:
    return work.tile // int(COMBINED_ROWS.value) * work.parts * math.prod(sizes)


def add_parts(
    problem: Problem, parts: tuple[Matrices, ...], targets: tuple[Matrices, ...], work: Walk, setup: Setup
) -> None:
    sizes = (1, *problem.sizes[1:]) if work.by_key else problem.sizes
    columns = next_power_of_two(max(own.pointer.shape[-1] for own in parts))
    arguments = (problem, parts, targets, sizes, work.parts, work.by_key, work.tile, columns)
    launch(add_parts_kernel, _programs(work, sizes), *arguments)


def merge_parts(
    problem: Problem, parts: tuple[Matrices, ...], out: Matrices, statistics: Matrices, work: Walk, setup: Setup
) -> None:
    arguments = (problem, parts, out, statistics, work.parts, work.tile, next_power_of_two(setup.call.v.shape[-1]))
    launch(merge_parts_kernel, _programs(work, problem.sizes), *arguments)
