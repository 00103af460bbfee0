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

from pullback.ops.attention.extents import open_matrices
from pullback.ops.attention.problem import Problem, Setup
from pullback.ops.attention.tiles import Tiles
from pullback.ops.sparse.structure import Structure
from pullback.ops.sparse.tiles import most_steps_for
from pullback.ops.sparse.walks import Cut, cut_into_walks
from pullback.ops.sparse.walks_kernel import (
    MERGED_ROWS,
    PART,
    PARTS,
    field_of,
    load_part,
    own_merge,
    total_of_parts,
    walks_from,
)
from pullback.runtime.device import current_gpu
from pullback.runtime.exponentials import LOWEST
from pullback.runtime.launch import launch
from pullback.runtime.matrices import Matrices, row_pointers, store_tile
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
    structure, band = call.layout, (None, None) if call.is_packed and not call.top_left else setup.band
    most_steps = most_steps_for(structure, math.prod(setup.axes.sizes), tile, step, current_gpu())
    if structure.heads == 1:
        most_steps, group = ceil_div(most_steps, group), 1
    cut = Cut(by_key, tile, step, most_steps, (problem.queries, problem.keys), band, group)
    tables = structure.tables(setup.call.q.device, cut_into_walks, cut)
    walks = walks_from(tables, setup.axes.matrices(tables.records), structure.block)
    return problem._replace(walks=walks), Walk(by_key, tile, walks.each, tables.parts, tables.most_parts)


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
    return 0 if problem.walks is None else field_of(problem.walks, index, owner, PART)


@triton.jit
def is_first_part(problem: Problem, index: tl.tuple, owner: tl.tensor) -> tl.tensor:
    return part_of(problem, index, owner) == 0


@triton.jit
def is_part(problem: Problem, index: tl.tuple, owner: tl.tensor) -> tl.tensor:
    return field_of(problem.walks, index, owner, PARTS) > 1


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
    index, merge = own_merge(problem.walks, sizes, count, TILE)
    indices, extent = open_matrices(problem, (index,))
    if (merge.parts > 0) & (extent.queries > 0):
        for n in tl.static_range(len(parts)):
            shape = (extent.keys if BY_KEY else extent.queries, problem.v_size if n else problem.qk_size)
            total = total_of_parts(parts[n], index, merge, 0, shape[1], COLUMNS)
            store_tile(targets[n], indices[0], merge.position, 0, shape, total)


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
    index, merge = own_merge(problem.walks, problem.sizes, count, TILE)
    indices, extent = open_matrices(problem, (index,))
    if merge.parts > 0:
        rows, queries = merge.row + tl.arange(0, MERGED_ROWS), merge.position + tl.arange(0, MERGED_ROWS)
        largest, total = tl.full([MERGED_ROWS], LOWEST, tl.float32), tl.zeros([MERGED_ROWS], tl.float32)
        values = tl.zeros([MERGED_ROWS, COLUMNS], tl.float32)
        for part in tl.range(merge.parts, loop_unroll_factor=4):
            own_largest = tl.load(row_pointers(parts[1], (merge.first + part,) + index, 0, rows))
            own_log = tl.load(row_pointers(parts[1], (merge.first + part,) + index, 1, rows))
            own_values = load_part(parts[0], index, merge, part, 0, problem.v_size, COLUMNS)
            new_largest = tl.maximum(largest, own_largest)
            decay, own_total = tl.exp(largest - new_largest), tl.exp(own_largest - new_largest + own_log)
            largest, total = new_largest, total * decay + own_total
            values = values * decay[:, None] + own_values * own_total[:, None]
        values /= tl.where(total == 0, 1.0, total)[:, None]
        store_tile(out, indices[0], merge.position, 0, (extent.queries, problem.v_size), values)
        tl.store(row_pointers(statistics, indices[0], 0, queries), largest, queries < extent.queries)
        tl.store(row_pointers(statistics, indices[0], 1, queries), tl.log(total), queries < extent.queries)


def empty_parts(walk: Walk, setup: Setup, *shapes: tuple[int, int]) -> tuple[Matrices, ...]:
    """An fp32 matrix of each shape for every part; or nothing, if no walk is cut."""
    heads = (setup.call.k if walk.by_key else setup.call.q).shape[-3]
    stack = (walk.parts, *setup.call.shape[:-3], heads)
    buffers = (setup.buffer((*stack, *shape), torch.float32) for shape in shapes if walk.parts)
    return tuple(map(setup.axes.stacked, buffers))


def _programs(walk: Walk, sizes: tuple[int, ...]) -> int:
    return walk.tile // int(MERGED_ROWS.value) * walk.parts * math.prod(sizes)


def add_parts(
    problem: Problem, parts: tuple[Matrices, ...], targets: tuple[Matrices, ...], walk: Walk, setup: Setup
) -> None:
    sizes = (1, *problem.sizes[1:]) if walk.by_key else problem.sizes
    columns = next_power_of_two(max(own.pointer.shape[-1] for own in parts))
    arguments = (problem, parts, targets, sizes, walk.parts, walk.by_key, walk.tile, columns)
    launch(add_parts_kernel, _programs(walk, sizes), *arguments)


def merge_parts(
    problem: Problem, parts: tuple[Matrices, ...], out: Matrices, statistics: Matrices, walk: Walk, setup: Setup
) -> None:
    arguments = (problem, parts, out, statistics, walk.parts, walk.tile, next_power_of_two(setup.call.v.shape[-1]))
    launch(merge_parts_kernel, _programs(walk, problem.sizes), *arguments)
