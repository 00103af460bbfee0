"""How a kernel reads the tables of `schedule.py` and `selection_schedule.py`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, load_tile, row_pointers, unravel
from pullback.ops.block_layout import schedule as host
from pullback.ops.block_layout import selection_schedule

FIRST_ENTRY, STEPS, PART, PARTS, STARTS = map(
    tl.constexpr, (host.FIRST_ENTRY, host.STEPS, host.PART, host.PARTS, host.STARTS)
)
COUNT, PAST_THE_END = map(tl.constexpr, (selection_schedule.COUNT, selection_schedule.PAST_THE_END))
ALL_RUNS = tl.constexpr(2**host.MOST_RUNS - 1)
COMBINED_ROWS = tl.constexpr(16)  # the shortest run


class Schedule(NamedTuple):
    records: Matrices
    entries: Any
    each: int  # how many work tiles a matrix has
    leading: int
    length: int | tl.constexpr  # of the streamed axis, under a selection, whose last block may have runs past it
    block: tl.constexpr
    listed: tl.constexpr  # under a selection, the size of the blocks that the entries number; else 0
    by_token: tl.constexpr  # the queries' blocks are single tokens


def schedule_from(tables: host.Tables, records: Matrices, block: int) -> Schedule:
    constants = map(tl.constexpr, (0, block, 0, False))
    return Schedule(records, tables.entries, tables.records.shape[1], tables.leading, *constants)


@triton.constexpr_function
def run_length(block: int, tile: int) -> int:
    return min(block, tile)


@triton.jit
def own_work_tile(schedule: Schedule) -> tl.tuple:
    """This program's work tile, and the number of its matrix. The long ones of all matrices start first."""
    number, ahead = tl.program_id(0), tl.num_programs(0) // schedule.each * schedule.leading
    is_leading = number < ahead
    span = tl.where(is_leading, schedule.leading, schedule.each - schedule.leading)
    digits, matrix = unravel(tl.where(is_leading, number, number - ahead), (span,))
    return digits[0] + tl.where(is_leading, 0, schedule.leading), matrix


@triton.jit
def field_of(schedule: Schedule, index: tl.tuple, work: tl.tensor, field: tl.tensor) -> tl.tensor:
    return tl.load(row_pointers(schedule.records, index, work, field))


@triton.jit
def stationary_starts(schedule: Schedule, index: tl.tuple, work: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    starts = ()
    for run in tl.static_range(TILE // run_length(schedule.block, TILE)):
        start = field_of(schedule, index, work, STARTS + run)
        # As it was, but known to be aligned.
        starts += (start if schedule.by_token and schedule.listed > 1 else start // 16 * 16,)
    return starts


@triton.jit
def listed_position(schedule: Schedule, first_entry: tl.tensor, count: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Under a selection: where the element lies that a mainloop reaches after `offset`, or each of a vector."""
    place = offset // schedule.listed
    block = tl.load(schedule.entries + first_entry + place, place < count, other=PAST_THE_END // schedule.listed)
    return offset + (block - place) * schedule.listed


@triton.jit
def entry_at(schedule: Schedule, position: tl.tensor) -> tl.tensor:
    return position // 16 << 8 | tl.where(position < schedule.length, ALL_RUNS, 0)


@triton.jit
def entries_of_step(
    schedule: Schedule, first_entry: tl.tensor, count: tl.tensor, offset: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """`offset` counts the elements that the mainloop has passed."""
    RUN: tl.constexpr = run_length(schedule.listed if schedule.listed > 0 else schedule.block, STEP)
    entries = ()
    for run in tl.static_range(STEP // RUN):
        if schedule.listed > 0:
            entries += (entry_at(schedule, listed_position(schedule, first_entry, count, offset + run * RUN)),)
        else:
            entries += (tl.load(schedule.entries + first_entry + offset // RUN + run),)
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
    """A tile as `device_lib/matrices.py` takes it: its start if it is one run, or else a vector of its positions."""
    if len(starts) == 1:
        return starts[0]
    else:
        RUN: tl.constexpr = SIZE // len(starts)
        positions = spread(starts, SIZE) + tl.arange(0, SIZE) % RUN
        # Triton 3.9 cannot see that the runs are aligned, and would load their elements singly.
        return tl.multiple_of(tl.max_contiguous(positions, RUN), 16)


@triton.jit
def last_of(starts: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    return starts[len(starts) - 1] + (SIZE // len(starts) - 1)


@triton.jit
def lacks_any(schedule: Schedule, entries: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Whether some block of a step is not stored."""
    lacking = ~entries[0]
    for n in tl.static_range(1, len(entries)):
        lacking |= ~entries[n]
    return lacking & (ALL_RUNS >> (8 - TILE // run_length(schedule.block, TILE))) != 0


@triton.jit
def is_stored(schedule: Schedule, entries: tl.tuple, TILE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`[TILE, STEP]`"""
    run = tl.arange(0, TILE) // run_length(schedule.block, TILE)
    return (spread(entries, STEP)[None, :] >> run[:, None]) & 1 != 0


class Combine(NamedTuple):
    """A few rows of a tile whose mainloop was split."""

    first: tl.tensor  # the number of its first part
    parts: tl.tensor  # 0 if this program has nothing to do
    row: tl.tensor  # within the tile
    position: tl.tensor


@triton.jit
def own_combine(schedule: Schedule, sizes: tl.tuple, parts: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's matrix, and its `Combine`. Every part has a program, and the first part's does the work."""
    RUN: tl.constexpr = run_length(schedule.block, TILE)
    digits, matrix = unravel(tl.program_id(0), (TILE // COMBINED_ROWS, parts))
    index, work, row = unravel(matrix, sizes)[0], digits[1], digits[0] * COMBINED_ROWS
    count = field_of(schedule, index, work, PARTS)
    count = tl.where((count > 1) & (field_of(schedule, index, work, PART) == 0), count, 0)
    return index, Combine(work, count, row, field_of(schedule, index, work, row // RUN + STARTS) // 16 * 16 + row % RUN)


@triton.jit
def load_part(
    parts: Matrices,
    index: tl.tuple,
    combine: Combine,
    part: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    shape = (combine.row + COMBINED_ROWS, width)
    return load_tile(parts, (combine.first + part,) + index, combine.row, column, shape, COMBINED_ROWS, COLUMNS)


@triton.jit
def total_of_parts(
    parts: Matrices, index: tl.tuple, combine: Combine, column: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([COMBINED_ROWS, COLUMNS], tl.float32)
    for part in tl.range(combine.parts, loop_unroll_factor=4):
        total += load_part(parts, index, combine, part, column, width, COLUMNS)
    return total
