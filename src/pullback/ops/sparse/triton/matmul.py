"""The three GEMMs between a compressed tensor and two dense ones.

    sdd: sparse = left @ right.T      dsd: left = sparse @ right      dsd: right = sparse.T @ left

A program takes one work tile (see `block_layout/schedule.py`). In sdd its rows of `left` are stationary, and each step
of the mainloop stores a tile. In dsd it accumulates one tile of the result. A long mainloop is split as in split-K, and
the combine kernel adds its parts in order.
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
from pullback.ops.sparse.call import LEFT, RIGHT, SPARSE, Matmul
from pullback.ops.sparse.triton.heuristics import MatmulConfig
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
    blocks: Any  # `Tables.blocks` of the schedule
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
    """Triton's pipeliner stages each scalar load through shared memory, whatever its size, so load two as one."""
    numbers = (tl.load(pointer),) if COUNT == 1 else ()
    for n in tl.static_range(COUNT // 2):
        pair = tl.load(pointer.to(tl.pointer_type(tl.int64)) + n)
        numbers += (pair.to(tl.int32), (pair >> 32).to(tl.int32))
    return numbers


@triton.jit
def _locate_step(
    schedule: Schedule,
    sparse: Compressed,
    sample: tl.tensor,
    stationary: tl.tensor,
    first_entry: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The streamed tile; pointers to the sparse tensor's `[TILE, STEP]`; and which of those are stored."""
    STATIONARY_RUNS: tl.constexpr = TILE // run_length(schedule.block, TILE)
    STREAMED_RUNS: tl.constexpr = STEP // run_length(schedule.block, STEP)
    streamed = tile_of([start_of(entry) for entry in entries_of_step(schedule, first_entry, 0, offset, STEP)], STEP)
    at = sparse.blocks + (first_entry + offset // (STEP // STREAMED_RUNS)).to(tl.int64) * STATIONARY_RUNS
    blocks, run = tl.zeros([TILE, STEP], tl.int32), tl.arange(0, TILE)[:, None] // (TILE // STATIONARY_RUNS)
    numbers = _load_in_pairs(at, STATIONARY_RUNS * STREAMED_RUNS)
    for down in tl.static_range(STATIONARY_RUNS):
        row = ()
        for across in tl.static_range(STREAMED_RUNS):
            row += (numbers[across * STATIONARY_RUNS + down],)
        blocks = tl.where(run == down, spread(row, STEP)[None, :], blocks)
    steps = _within_block(schedule, stationary, TILE)[:, None] * sparse.stationary
    steps += _within_block(schedule, streamed, STEP)[None, :] * sparse.streamed
    base = sparse.pointer + sample.to(tl.int64) * sparse.sample
    return streamed, base + (tl.maximum(blocks, 0).to(tl.int64) * sparse.block + steps), blocks >= 0


@triton.jit
def pullback_sparse_matmul_sdd(
    schedule: Schedule,
    left: Dense,
    right: Dense,
    out: Compressed,
    sizes: tl.tuple,
    TF32: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = CONFIG.width
    work, matrix = own_work_tile(schedule)
    index = unravel(matrix, sizes)[0]
    stationary = tile_of(stationary_starts(schedule, index, work, CONFIG.tile), CONFIG.tile)
    first_entry = field_of(schedule, index, work, FIRST_ENTRY)
    end = field_of(schedule, index, work, STEPS) * CONFIG.step
    tl.assume(end > 0)
    first_columns = _load(left, index, stationary, 0, CONFIG.tile, WIDTH)
    for offset in range(0, end, CONFIG.step):
        streamed, pointers, stored = _locate_step(
            schedule, out, index[0], stationary, first_entry, offset, CONFIG.tile, CONFIG.step
        )
        total = tl.full([CONFIG.tile, CONFIG.step], 0, tl.float32)
        total = dot(first_columns, tl.trans(_load(right, index, streamed, 0, CONFIG.step, WIDTH)), total, TF32)
        if left.width > WIDTH:
            for column in range(WIDTH, left.width, WIDTH):
                own = _load(left, index, stationary, column, CONFIG.tile, WIDTH)
                total = dot(own, tl.trans(_load(right, index, streamed, column, CONFIG.step, WIDTH)), total, TF32)
        tl.store(pointers, total, stored)


@triton.jit
def pullback_sparse_matmul_dsd(
    schedule: Schedule,
    sparse: Compressed,
    dense: Dense,
    out: Dense,
    parts: Matrices | None,
    sizes: tl.tuple,
    TF32: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    work, matrix = own_work_tile(schedule)
    index = unravel(matrix, sizes)[0]
    stationary = tile_of(stationary_starts(schedule, index, work, CONFIG.tile), CONFIG.tile)
    column = index[2] * CONFIG.width
    first_entry = field_of(schedule, index, work, FIRST_ENTRY)
    end = field_of(schedule, index, work, STEPS) * CONFIG.step
    tl.assume(end > 0)
    total = tl.full([CONFIG.tile, CONFIG.width], 0, tl.float32)
    for done in range(0, end, CONFIG.step):
        # A causal pattern's columns all end at the last row. Mainloops that start there keep pace, and share L2.
        offset = end - CONFIG.step - done
        streamed, pointers, stored = _locate_step(
            schedule, sparse, index[0], stationary, first_entry, offset, CONFIG.tile, CONFIG.step
        )
        rows = _load(dense, index, streamed, column, CONFIG.step, CONFIG.width)
        total = dot(tl.load(pointers, stored, other=0), rows, total, TF32)
    if parts is not None and field_of(schedule, index, work, PARTS) > 1:
        store_tile(parts, (work,) + index, 0, column, (total.shape[0], out.width), total)
    else:
        _store(out, index, stationary, column, total)


@triton.jit(do_not_specialize=["count"])
def pullback_sparse_matmul_combine(
    schedule: Schedule, parts: Matrices, out: Dense, sizes: tl.tuple, count: tl.tensor, CONFIG: tl.constexpr
) -> None:
    index, combine = own_combine(schedule, sizes, count, CONFIG.tile)
    if combine.parts > 0:
        column = index[2] * CONFIG.width
        _store(
            out, index, combine.position, column, total_of_parts(parts, index, combine, column, out.width, CONFIG.width)
        )


def _dense(tensor: Tensor) -> Dense:
    length, width = tensor.shape[-2:]
    transposed = tensor.stride(-2) == 1 and tensor.stride(-1) != 1
    matrices = matrices_of(tensor.mT if transposed else tensor)._replace(pointer=tensor)
    return Dense(matrices, length, tl.constexpr(width), tl.constexpr(transposed))


def matmul(call: Matmul, structure: Structure, config: MatmulConfig) -> None:
    gpu, (batch, heads, rows, width) = current_gpu(), call.left.shape
    sizes = (batch, heads) if call.result_index == SPARSE else (batch, heads, ceil_div(width, config.width))
    most_steps = config.most_steps or most_steps_for(structure, math.prod(sizes), config.tile, config.step, gpu)
    lengths = rows, call.right.shape[2]
    tiling = Tiling(call.result_index == RIGHT, config.tile, config.step, most_steps, lengths, with_blocks=True)
    tables = structure.tables(call.left.device, build_schedule, tiling)
    schedule = schedule_from(
        tables, matrices_of(tables.records[None])._replace(pointer=tables.records), structure.block
    )

    sample, block, row, column = call.sparse.stride()
    sparse = Compressed(
        call.sparse, tables.blocks, sample, block, *((column, row) if tiling.by_column else (row, column))
    )
    left, right, programs = _dense(call.left), _dense(call.right), schedule.each * math.prod(sizes)
    constants = allows_tf32(call.sparse.dtype), config._replace(most_steps=0)
    if call.result_index == SPARSE:
        launch(pullback_sparse_matmul_sdd, programs, schedule, left, right, sparse, sizes, *constants, **config.options)
        return
    out, given = (left, right) if call.result_index == LEFT else (right, left)
    parts = None
    if tables.parts:
        parts = matrices_of(empty(call.left, (tables.parts, batch, heads, config.tile, width), torch.float32))
    launch(
        pullback_sparse_matmul_dsd, programs, schedule, sparse, given, out, parts, sizes, *constants, **config.options
    )
    if parts is not None:
        programs = config.tile // COMBINED_ROWS.value * tables.parts * math.prod(sizes)
        launch(pullback_sparse_matmul_combine, programs, schedule, parts, out, sizes, tables.parts, constants[1])
