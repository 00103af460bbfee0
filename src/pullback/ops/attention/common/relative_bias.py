"""A relative bias, `table[centre + key - query]`: how a tile reads it, and how it gets its gradient.

An MMA gives a thread columns c, c + 1, c + 8, c + 9 and so on of a row; see bias_layout.py. The table is staged with
those side by side for every c. Wherever a tile lies, a thread then loads aligned vectors straight into its registers:

    staged[x] = table[x], table[x + 1], table[x + 8], table[x + 9], ...

The gradient is the sum of dscores along each diagonal. Rotating row r of a strip left by r turns its diagonals into
columns, which a thread sums in its registers. So 16 by 32 scores take 47 atomic additions.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import Matrices, offset_of, row_pointers, rows_from, start_of_row, unravel
from pullback.ops.attention.call import joint_batch
from pullback.ops.attention.common.block_info import TileCoord, keys_of_tile
from pullback.ops.attention.common.params import Problem, Setup
from pullback.ops.attention.common.seqlen_info import SeqlenInfo
from pullback.ops.block_layout.schedule_device import spread
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

STRIP = tl.constexpr(16)  # the rows of one warp
STAGED_AT_ONCE = tl.constexpr(256)


@triton.jit
def _centre(problem: Problem, seqlen: SeqlenInfo) -> tl.tensor:
    """The entry for a matrix's first query and first key."""
    return (problem.queries if problem.top_left else problem.keys) - 1 - seqlen.diagonal


@triton.jit
def _positions(starts: tl.tuple, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Every `STEP`th of a tile that has runs with these starts."""
    return spread(starts, SIZE // STEP) + tl.arange(0, SIZE // STEP) * STEP % (SIZE // len(starts))


@triton.jit
def load_relative(
    table: Matrices, problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Under `BY_KEY` the table was staged in reverse, so in both cases entries rise along a row."""
    seqlen, centre = coord.seqlen, _centre(problem, coord.seqlen)
    if BY_KEY:
        rows, shape = keys_of_tile(coord, CONFIG), (seqlen.keys, seqlen.queries)
        centre = problem.queries + problem.keys - 2 - centre
    else:
        rows, shape = rows_from(coord.query, CONFIG.block_m), (seqlen.queries, seqlen.keys)
    HEIGHT: tl.constexpr = rows.shape[0]
    WIDTH: tl.constexpr = CONFIG.block_m if BY_KEY else CONFIG.block_n
    STAGED: tl.constexpr = table.row // table.itemsize
    VECTOR: tl.constexpr = min(STAGED, WIDTH // len(coord.step.starts) // 4)

    # Rows and runs past the end are masked later. Clamped, they stay within the copy's padding.
    by_row = offset_of(coord.matrix, table.batch) // table.row + (centre - tl.minimum(rows, shape[0] - 1))
    by_column = _positions([tl.minimum(start, shape[1]) for start in coord.step.starts], WIDTH, 4 * VECTOR)
    # [vector, g or g + 8, warp, g, thread of four]
    by_row = by_row.reshape(HEIGHT // 16, 2, 8).permute(1, 0, 2).reshape(HEIGHT)
    entries = by_column.to(tl.int64)[:, None, None] + by_row[None, :, None] + 2 * tl.arange(0, 4)[None, None, :]
    pointers = table.pointer + entries.reshape(entries.numel)[:, None] * STAGED + tl.arange(0, VECTOR)[None, :]
    vectors = tl.load(pointers).reshape(WIDTH // (4 * VECTOR), 2, HEIGHT // 16, 8, 4, VECTOR // 2, 2)
    return vectors.permute(2, 1, 3, 0, 5, 4, 6).reshape(HEIGHT, WIDTH)


@triton.jit
def add_diagonals(
    sums: Matrices,
    problem: Problem,
    index: tl.tuple,
    seqlen: SeqlenInfo,
    query_starts: tl.tuple,
    key_starts: tl.tuple,
    dscores: tl.tensor,
) -> None:
    """Each strip of the tile adds to its own row of `sums`."""
    STRIPS: tl.constexpr = dscores.shape[0] // STRIP
    RUNS: tl.constexpr = len(key_starts)
    WIDTH: tl.constexpr = dscores.shape[1] // RUNS
    blocks = dscores.reshape(STRIPS, STRIP, RUNS, WIDTH).permute(1, 0, 2, 3).reshape(STRIP, STRIPS * RUNS, WIDTH)
    columns = tl.arange(0, WIDTH)
    sources = tl.broadcast_to(tl.arange(0, STRIP)[:, None, None] + columns[None, None, :], blocks.shape)
    rotated = tl.gather(blocks, sources % WIDTH, 2)

    queries, keys = _positions(query_starts, dscores.shape[0], STRIP), spread(key_starts, RUNS)
    corners = (keys[None, :] - queries[:, None] + _centre(problem, seqlen)).reshape(STRIPS * RUNS)
    pointers = start_of_row(sums, index, tl.arange(0, STRIPS * RUNS) // RUNS)[:, None]
    for wrapped in tl.static_range(2):  # what the rotation carried round lies left of the block's first diagonal
        diagonals = tl.sum(tl.where(sources // WIDTH == wrapped, rotated, 0.0), 0)
        offsets = (columns - wrapped * WIDTH)[None, :]
        entries = corners[:, None] + offsets
        inside = (offsets > -STRIP) & (entries >= 0) & (entries < problem.queries + problem.keys - 1)
        tl.atomic_add(pointers + entries, diagonals, inside, sem="relaxed")


@triton.jit
def pullback_attn_stage_table(
    table: Matrices, copies: tl.tuple, sizes: tl.tuple, length: tl.tensor, tiles: tl.tensor, VECTOR: tl.constexpr
) -> None:
    tile, matrix = unravel(tl.program_id(0), (tiles,))
    index, rows = unravel(matrix, sizes)[0], tile[0] * STAGED_AT_ONCE + tl.arange(0, STAGED_AT_ONCE)
    columns = tl.arange(0, VECTOR)[None, :]
    entries = rows[:, None] + columns // 2 * 8 + columns % 2
    for n in tl.static_range(len(copies)):
        values = tl.load(row_pointers(table, index, 0, length - 1 - entries if n else entries), entries < length, 0)
        tl.store(start_of_row(copies[n], index, rows)[:, None] + columns, values)


def stage_table(setup: Setup, with_reverse: bool = False) -> tuple[Matrices | None, ...]:
    """The copy that kernels read, and perhaps another for bwd_dkdv."""
    table, axes = setup.call.table, setup.axes
    if table is None:
        return None, None
    dtype, length = torch.float32 if table.dtype == torch.float64 else table.dtype, table.shape[-1]
    # Decoding is bound by memory, and reads an entry too few times to pay for a wide copy.
    vector = 2 if setup.traits.decoded_rows else 16 // dtype.itemsize
    tiles = ceil_div(length + setup.padding + 1, STAGED_AT_ONCE.value)
    shape = (*joint_batch([table]), tiles * STAGED_AT_ONCE.value, vector)
    copies = tuple(axes.rows(setup.buffer(shape, dtype)) for _ in range(1 + with_reverse))
    sizes = axes.sizes_of(copies[0])
    launch(pullback_attn_stage_table, math.prod(sizes) * tiles, axes.term(table), copies, sizes, length, tiles, vector)
    return copies


def zero_diagonals(dtable: Tensor, batch: tuple[int, ...], setup: Setup) -> Tensor:
    """fp32 sums for `add_diagonals`."""
    return setup.buffer((*batch, setup.dq_rows // STRIP.value, dtable.shape[-1]), torch.float32, zeroed=True)
