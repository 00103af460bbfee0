"""(tables, GPU) -> launch configurations. None of them depends on the batch, so a new batch size compiles nothing.

Tables of one dtype whose widths round up to the same power of two are of one *kind*. A kernel has a branch, and a
tile, for each kind that it serves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from pullback.runtime.device import INTERPRETER, Gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two

LOOKUP_WARPS = 4
LOOKUP_LOADS = 8  # of 16 bytes, that each thread keeps in flight
BAGS_IN_BLOCK = 128

LONG_ELEMENTS = 32
SHORT_RUN = 4
LOOKUP_REGISTERS = None
LOOKUP_PIECES = 2
LOOKUP_DEPTH = 1
NARROW_DEPTH = 1
UPDATE_ELEMENTS = 16  # that each thread holds of a tile of gradients
WIDEST_FOR_ONE_WARP = 512
WIDE_WARPS = 8
SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
CHUNKS_PER_PROCESSOR = 64
SEAM_ELEMENTS = 64
REGISTERS = 128
SEAM_REGISTERS = 128
ENTRY_IDS = 512


class Kind(NamedTuple):
    columns: int
    dtype: tl.dtype


class LookupTiles(NamedTuple):
    """Each field has an entry for each kind. A row of a tile is a bag, and `unroll` ids of each are in flight."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    pieces: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    unroll: tuple[int, ...]
    block: int  # the grid has a fixed number of programs for each block of so many samples
    threads: int


class UpdateTiles(NamedTuple):
    """For the kinds from `first_kind` on that one launch serves. A row of a tile is a sorted entry, or a seam."""

    rows: tuple[int, ...]
    long_rows: tuple[int, ...]
    seam_rows: tuple[int, ...]
    columns: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    first_kind: int
    widest: int  # of all kinds
    warps: int
    short: int


def _threads(warps: int, gpu: Gpu) -> int:
    return warps * (64 if gpu.backend == "hip" else 32)


def _rows(elements: int, columns: int, most: int, gpu: Gpu) -> int:
    return 4 if gpu == INTERPRETER else min(max(elements // columns, 1), most)


def lookup_tiles(kinds: Sequence[Kind], alignment: int, gpu: Gpu) -> LookupTiles:
    tiles = []
    for columns, dtype in kinds:
        vector = min(128 // dtype.primitive_bitwidth, columns, max(alignment, 4))
        # A bag gets fewer threads than its row has vectors, for each of them works out the row's address.
        pieces = min(max(columns // (8 * vector), 1), LOOKUP_PIECES)
        elements = _threads(LOOKUP_WARPS, gpu) * vector * pieces * (LOOKUP_DEPTH if columns > 32 else NARROW_DEPTH)
        held = max(columns * _rows(elements, columns, BAGS_IN_BLOCK, gpu) // (_threads(LOOKUP_WARPS, gpu) * vector), 1)
        unroll = max(LOOKUP_LOADS // held, 1)
        tiles.append((_rows(elements, columns, BAGS_IN_BLOCK, gpu), columns, pieces, dtype, unroll))
    return LookupTiles._make([*zip(*tiles, strict=True), 8 if gpu == INTERPRETER else BAGS_IN_BLOCK, _threads(LOOKUP_WARPS, gpu)])


def id_tile(widest: int, gpu: Gpu) -> tuple[int, int]:
    """Rows and columns, for the kernels in which a row of a tile is one id."""
    columns = min(next_power_of_two(widest), 128)
    return (32 if gpu == INTERPRETER else min(4096 // columns, 256)), columns


def update_tiles(kinds: Sequence[Kind], full_states: int, gpu: Gpu) -> list[UpdateTiles]:
    """A rule needs whole rows. One warp holds those of all but the widest tables, and then needs no barriers."""
    narrow = sum(kind.columns <= WIDEST_FOR_ONE_WARP for kind in kinds)
    launches = []
    for first, group, warps in ((0, kinds[:narrow], 1), (narrow, kinds[narrow:], WIDE_WARPS)):
        if group:
            columns, dtypes = zip(*group, strict=True)
            rows, long_rows, seam_rows = (
                tuple(_rows(_threads(warps, gpu) * held, own, SHORTEST_CHUNK, gpu) for own in columns)
                for held in (UPDATE_ELEMENTS // (2 if full_states else 1), LONG_ELEMENTS, SEAM_ELEMENTS)
            )
            launches.append(UpdateTiles(rows, long_rows, seam_rows, columns, dtypes, first, kinds[-1].columns, warps, 2 if gpu == INTERPRETER else SHORT_RUN))
    return launches


def chunk_length(entries: int, gpu: Gpu) -> int:
    """Long chunks leave few seams, and short ones keep every processor busy."""
    if gpu == INTERPRETER:
        return 16
    length = next_power_of_two(entries // (CHUNKS_PER_PROCESSOR * gpu.processors))
    return min(max(length, SHORTEST_CHUNK), LONGEST_CHUNK)
