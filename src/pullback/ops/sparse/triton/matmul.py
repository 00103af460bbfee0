"""The three products of a compressed tensor and two dense ones.

    sparse = left @ right.T      left = sparse @ right      right = sparse.T @ left

A program takes one walk (see `walks.py`). For the first product it keeps its rows of `left`, and stores a tile at each
step. For the others it owns a tile of the result, and adds a product at each step; a long walk's parts are added by a
second kernel, in order.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, dot, load_tile, matrices_of, store_tile, unravel
from pullback.ops.block_layout.schedule import Tiling, build_schedule, most_steps_for
from pullback.ops.block_layout.schedule_device import (
    COMBINED_ROWS,
    FIRST_ENTRY,
    PARTS,
    STEPS,
    Schedule,
    entries_of_step,
    field_of,
    own_combine,
    own_work_tile,
    run_length,
    schedule_from,
    spread,
    start_of,
    stationary_starts,
    tile_of,
    total_of_parts,
)
from pullback.ops.block_layout.structure import Structure
from pullback.ops.sparse.call import LEFT, RIGHT, SPARSE, Product
from pullback.ops.sparse.triton.heuristics import matmul_tiles
from pullback.runtime.device import allows_tf32, current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div


class Dense(NamedTuple):
    """`[length, width]` matrices. They are held transposed if that makes their columns contiguous."""

    matrices: Matrices
    length: int
    width: tl.constexpr
    transposed: tl.constexpr


class Compressed(NamedTuple):
    """Strides are in elements."""

    pointer: Any
    blocks: Any  # as in walks.py
    sample: int
    block: int
    stationary: int
    streamed: int


@triton.jit
def _load(
    dense: Dense, index: tl.tuple, rows: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    if dense.transposed:
        return tl.trans(load_tile(dense.matrices, index, column, rows, (dense.width, dense.length), COLUMNS, ROWS))
    else:
        return load_tile(dense.matrices, index, rows, column, (dense.length, dense.width), ROWS, COLUMNS)


@triton.jit
def _store(dense: Dense, index: tl.tuple, rows: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if dense.transposed:
        store_tile(dense.matrices, index, column, rows, (dense.width, dense.length), tl.trans(tile))
    else:
        store_tile(dense.matrices, index, rows, column, (dense.length, dense.width), tile)


@triton.jit
def _within_block(schedule: Schedule, tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if schedule.block <= SIZE:
        return (tl.arange(0, SIZE) % schedule.block).to(tl.int64)
    else:
        return (tile % schedule.block + tl.arange(0, SIZE)).to(tl.int64)


@triton.jit
def _load_in_pairs(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The pipeline takes each scalar load through shared memory, whatever its size."""
    numbers = (tl.load(pointer),) if COUNT == 1 else ()
    for n in tl.static_range(COUNT // 2):
        pair = tl.load(pointer.to(tl.pointer_type(tl.int64)) + n)
        numbers += (pair.to(tl.int32), (pair >> 32).to(tl.int32))
    return numbers


@triton.jit
def _take_step(
    schedule: Schedule,
    sparse: Compressed,
    sample: tl.tensor,
    stationary: tl.tensor,
    first_entry: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The tile that is walked; pointers to the sparse tensor's `[TILE, STEP]`; and which of those are stored."""
    OWNED: tl.constexpr = TILE // run_length(schedule.block, TILE)
    WALKED: tl.constexpr = STEP // run_length(schedule.block, STEP)
    streamed = tile_of([start_of(entry) for entry in entries_of_step(schedule, first_entry, offset, STEP)], STEP)
    at = sparse.blocks + (first_entry + offset // (STEP // WALKED)).to(tl.int64) * OWNED
    blocks, run = tl.zeros([TILE, STEP], tl.int32), tl.arange(0, TILE)[:, None] // (TILE // OWNED)
    numbers = _load_in_pairs(at, OWNED * WALKED)
    for down in tl.static_range(OWNED):
        row = ()
        for across in tl.static_range(WALKED):
            row += (numbers[across * OWNED + down],)
        blocks = tl.where(run == down, spread(row, STEP)[None, :], blocks)
    steps = _within_block(schedule, stationary, TILE)[:, None] * sparse.stationary
    steps += _within_block(schedule, streamed, STEP)[None, :] * sparse.streamed
    corner = sparse.pointer + sample.to(tl.int64) * sparse.sample
    return streamed, corner + (tl.maximum(blocks, 0).to(tl.int64) * sparse.block + steps), blocks >= 0


@triton.jit
def to_sparse_kernel(
    schedule: Schedule,
    left: Dense,
    right: Dense,
    out: Compressed,
    sizes: tl.tuple,
    TF32: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILES.width
    work, matrix = own_work_tile(schedule)
    index = unravel(matrix, sizes)[0]
    stationary = tile_of(stationary_starts(schedule, index, work, TILES.tile), TILES.tile)
    first_entry, end = field_of(schedule, index, work, FIRST_ENTRY), field_of(schedule, index, work, STEPS) * TILES.step
    tl.assume(end > 0)
    first_columns = _load(left, index, stationary, 0, TILES.tile, WIDTH)
    for offset in range(0, end, TILES.step):
        streamed, pointers, stored = _take_step(
            schedule, out, index[0], stationary, first_entry, offset, TILES.tile, TILES.step
        )
        total = tl.full([TILES.tile, TILES.step], 0, tl.float32)
        total = dot(first_columns, tl.trans(_load(right, index, streamed, 0, TILES.step, WIDTH)), total, TF32)
        if left.width > WIDTH:
            for column in range(WIDTH, left.width, WIDTH):
                own = _load(left, index, stationary, column, TILES.tile, WIDTH)
                total = dot(own, tl.trans(_load(right, index, streamed, column, TILES.step, WIDTH)), total, TF32)
        tl.store(pointers, total, stored)


@triton.jit
def to_dense_kernel(
    schedule: Schedule,
    sparse: Compressed,
    dense: Dense,
    out: Dense,
    parts: Matrices | None,
    sizes: tl.tuple,
    TF32: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    work, matrix = own_work_tile(schedule)
    index = unravel(matrix, sizes)[0]
    stationary, column = (
        tile_of(stationary_starts(schedule, index, work, TILES.tile), TILES.tile),
        index[2] * TILES.width,
    )
    first_entry, end = field_of(schedule, index, work, FIRST_ENTRY), field_of(schedule, index, work, STEPS) * TILES.step
    tl.assume(end > 0)
    total = tl.full([TILES.tile, TILES.width], 0, tl.float32)
    for passed in range(0, end, TILES.step):
        # A causal pattern's columns all end at the last row. From there their walks keep pace, and share L2.
        offset = end - TILES.step - passed
        streamed, pointers, stored = _take_step(
            schedule, sparse, index[0], stationary, first_entry, offset, TILES.tile, TILES.step
        )
        rows = _load(dense, index, streamed, column, TILES.step, TILES.width)
        total = dot(tl.load(pointers, stored, other=0), rows, total, TF32)
    if parts is not None and field_of(schedule, index, work, PARTS) > 1:
        store_tile(parts, (work,) + index, 0, column, (total.shape[0], out.width), total)
    else:
        _store(out, index, stationary, column, total)


@triton.jit(do_not_specialize=["count"])
def add_parts_kernel(
    schedule: Schedule, parts: Matrices, out: Dense, sizes: tl.tuple, count: tl.tensor, TILES: tl.constexpr
) -> None:
    index, combine = own_combine(schedule, sizes, count, TILES.tile)
    if combine.parts > 0:
        column = index[2] * TILES.width
        _store(
            out, index, combine.position, column, total_of_parts(parts, index, combine, column, out.width, TILES.width)
        )


def _dense(tensor: Tensor) -> Dense:
    length, width = tensor.shape[-2:]
    transposed = tensor.stride(-2) == 1 and tensor.stride(-1) != 1
    matrices = matrices_of(tensor.mT if transposed else tensor)._replace(pointer=tensor)
    return Dense(matrices, length, tl.constexpr(width), tl.constexpr(transposed))


def multiply(call: Product, structure: Structure) -> None:
    gpu, (batch, heads, rows, width) = current_gpu(), call.left.shape
    tiles = matmul_tiles(call.made == SPARSE, width, call.left.element_size(), gpu)
    sizes = (batch, heads) if call.made == SPARSE else (batch, heads, ceil_div(width, tiles.width))
    most_steps = tiles.most_steps or most_steps_for(structure, math.prod(sizes), tiles.tile, tiles.step, gpu)
    cut = Tiling(call.made == RIGHT, tiles.tile, tiles.step, most_steps, (rows, call.right.shape[2]), with_blocks=True)
    tables = structure.tables(call.left.device, build_schedule, cut)
    schedule = schedule_from(
        tables, matrices_of(tables.records[None])._replace(pointer=tables.records), structure.block
    )

    sample, block, row, column = call.sparse.stride()
    sparse = Compressed(call.sparse, tables.blocks, sample, block, *((column, row) if cut.by_column else (row, column)))
    left, right, programs = _dense(call.left), _dense(call.right), schedule.each * math.prod(sizes)
    constants = allows_tf32(call.sparse.dtype), tiles._replace(most_steps=0)
    if call.made == SPARSE:
        launch(to_sparse_kernel, programs, schedule, left, right, sparse, sizes, *constants, **tiles.options)
        return
    out, given = (left, right) if call.made == LEFT else (right, left)
    parts = None
    if tables.parts:
        parts = matrices_of(empty(call.left, (tables.parts, batch, heads, tiles.tile, width), torch.float32))
    launch(to_dense_kernel, programs, schedule, sparse, given, out, parts, sizes, *constants, **tiles.options)
    if parts is not None:
        programs = tiles.tile // COMBINED_ROWS.value * tables.parts * math.prod(sizes)
        launch(add_parts_kernel, programs, schedule, parts, out, sizes, tables.parts, constants[1])
