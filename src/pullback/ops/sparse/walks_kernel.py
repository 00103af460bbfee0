"""Kernels' side of `walks.py`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pullback.ops.sparse import walks as fields
from pullback.runtime.matrices import Matrices, load_tile, row_pointers, unravel

FIRST_ENTRY, STEPS, PART, PARTS, STARTS = map(
    tl.constexpr, (fields.FIRST_ENTRY, fields.STEPS, fields.PART, fields.PARTS, fields.STARTS)
)
ALL_RUNS = tl.constexpr(2**fields.MOST_RUNS - 1)
MERGED_ROWS = tl.constexpr(16)  # the shortest run


class Walks(NamedTuple):
    records: Matrices
    entries: Any
    each: int  # how many a matrix has
    leading: int
    block: tl.constexpr


def walks_from(tables: fields.Tables, records: Matrices, block: int) -> Walks:
    return Walks(records, tables.entries, tables.records.shape[1], tables.leading, tl.constexpr(block))


@triton.constexpr_function
def run_length(block: int, tile: int) -> int:
    return min(block, tile)


@triton.jit
def own_walk(walks: Walks) -> tl.tuple:
    """This program's walk, and the number of its matrix. The long walks of all matrices start before any other."""
    number, ahead = tl.program_id(0), tl.num_programs(0) // walks.each * walks.leading
    is_leading = number < ahead
    span = tl.where(is_leading, walks.leading, walks.each - walks.leading)
    digits, matrix = unravel(tl.where(is_leading, number, number - ahead), (span,))
    return digits[0] + tl.where(is_leading, 0, walks.leading), matrix


@triton.jit
def field_of(walks: Walks, index: tl.tuple, walk: tl.tensor, field: tl.tensor) -> tl.tensor:
    return tl.load(row_pointers(walks.records, index, walk, field))


@triton.jit
def owned_starts(walks: Walks, index: tl.tuple, walk: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    starts = ()
    for run in tl.static_range(TILE // run_length(walks.block, TILE)):
        starts += (field_of(walks, index, walk, STARTS + run) // 16 * 16,)  # as it was, but known to be aligned
    return starts


@triton.jit
def entries_of_step(walks: Walks, first_entry: tl.tensor, offset: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """`offset` counts the elements that the walk has passed."""
    RUN: tl.constexpr = run_length(walks.block, STEP)
    entries = ()
    for run in tl.static_range(STEP // RUN):
        entries += (tl.load(walks.entries + first_entry + offset // RUN + run),)
    return entries


@triton.jit
def start_of(entry: tl.tensor) -> tl.tensor:
    return (entry >> 8) * 16


@triton.jit
def spread(values: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """Each run's value, for all its elements."""
    run, result = tl.arange(0, SIZE) // (SIZE // len(values)), tl.full([SIZE], 0, tl.int32) + values[0]
    for n in tl.static_range(1, len(values)):
        result = tl.where(run == n, values[n], result)
    return result


@triton.jit
def tile_of(starts: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """A tile as `runtime/matrices.py` takes it: its start if it is one run, or else a vector of its positions."""
    if len(starts) == 1:
        return starts[0]
    else:
        return spread(starts, SIZE) + tl.arange(0, SIZE) % (SIZE // len(starts))


@triton.jit
def last_of(starts: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    return starts[len(starts) - 1] + (SIZE // len(starts) - 1)


@triton.jit
def lacks_any(walks: Walks, entries: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Whether some block of a step is not stored."""
    lacking = ~entries[0]
    for n in tl.static_range(1, len(entries)):
        lacking |= ~entries[n]
    return lacking & (ALL_RUNS >> (8 - TILE // run_length(walks.block, TILE))) != 0


@triton.jit
def is_stored(walks: Walks, entries: tl.tuple, TILE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`[TILE, STEP]`"""
    run = tl.arange(0, TILE) // run_length(walks.block, TILE)
    return (spread(entries, STEP)[None, :] >> run[:, None]) & 1 != 0


class Merge(NamedTuple):
    """A few rows of a tile whose walk was cut."""

    first: tl.tensor  # the number of its first part
    parts: tl.tensor  # 0 if this program has nothing to do
    row: tl.tensor  # within the tile
    position: tl.tensor


@triton.jit
def own_merge(walks: Walks, sizes: tl.tuple, parts: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's matrix, and its `Merge`. There is a program for every part, and the first part's does the work."""
    RUN: tl.constexpr = run_length(walks.block, TILE)
    digits, matrix = unravel(tl.program_id(0), (TILE // MERGED_ROWS, parts))
    index, walk, row = unravel(matrix, sizes)[0], digits[1], digits[0] * MERGED_ROWS
    count = field_of(walks, index, walk, PARTS)
    count = tl.where((count > 1) & (field_of(walks, index, walk, PART) == 0), count, 0)
    return index, Merge(walk, count, row, field_of(walks, index, walk, row // RUN + STARTS) // 16 * 16 + row % RUN)


@triton.jit
def load_part(
    parts: Matrices,
    index: tl.tuple,
    merge: Merge,
    part: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    shape = (merge.row + MERGED_ROWS, width)
    return load_tile(parts, (merge.first + part,) + index, merge.row, column, shape, MERGED_ROWS, COLUMNS)


@triton.jit
def total_of_parts(
    parts: Matrices, index: tl.tuple, merge: Merge, column: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([MERGED_ROWS, COLUMNS], tl.float32)
    for part in tl.range(merge.parts, loop_unroll_factor=4):
        total += load_part(parts, index, merge, part, column, width, COLUMNS)
    return total
