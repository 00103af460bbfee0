"""(tables, GPU) -> launch configurations. None of them depends on the batch, so a new batch size compiles nothing.

Tables of one dtype whose widths round up to the same power of two are of one *kind*. A kernel has a branch, and a
tile, for each kind that it serves. Tiles are sized by what a thread holds. The interpreter gets tiny ones.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from pullback.runtime.device import INTERPRETER, Gpu
from pullback.runtime.sizes import next_power_of_two

SAMPLES_IN_BLOCK = 128
VECTORS_IN_FLIGHT = 8  # for each thread of the lookup
IDS_TO_LOCATE = 256  # for each program that makes entries

WIDEST_FOR_ONE_WARP = 512
LONGEST_CHUNK = 128
MOST_ROWS = 32
SHORT_RUN = 4
# Without a cap, ptxas gives the update more registers than pay, and has the seams wait for each load in turn.
UPDATE_REGISTERS = 128


class Kind(NamedTuple):
    columns: int
    dtype: tl.dtype


class LookupTiles(NamedTuple):
    """The tuples have an entry for each kind."""

    bags: tuple[int, ...]
    columns: tuple[int, ...]
    pieces: tuple[int, ...]  # of a row, that each thread reads a part of
    unroll: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    block: int  # the grid has a fixed number of programs for each block of so many samples
    warps: int
    threads: int


class UpdateTiles(NamedTuple):
    """For the kinds from `first_kind` on that one launch serves."""

    runs: tuple[int, ...]  # updated at once
    entries: tuple[int, ...]  # of a long run, summed at once
    seams: tuple[int, ...]  # summed at once
    columns: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    first_kind: int
    widest: int  # of all kinds
    short_run: int
    warps: int

    def options(self, gpu: Gpu) -> dict[str, Any]:
        return {"num_warps": self.warps} | ({"maxnreg": UPDATE_REGISTERS} if gpu.backend == "cuda" else {})


def _threads(warps: int, gpu: Gpu) -> int:
    return warps * (64 if gpu.backend == "hip" else 32)


def _rows(elements: int, columns: int, most: int, gpu: Gpu) -> int:
    return 4 if gpu == INTERPRETER else min(max(elements // columns, 1), most)


def lookup_tiles(kinds: Sequence[Kind], alignment: int, gpu: Gpu) -> LookupTiles:
    """A thread takes two vectors: of one row, which halves the work on addresses, or of two if rows are narrow."""
    warps = 2 if kinds[-1].columns <= 1024 else 8
    threads, tiles = _threads(warps, gpu), []
    for columns, dtype in kinds:
        vector = min(128 // dtype.primitive_bitwidth, columns, max(alignment, 4))
        bags = _rows(2 * threads * vector, columns, SAMPLES_IN_BLOCK, gpu)
        vectors_held = max(bags * columns // (threads * vector), 2)
        pieces = 2 if columns >= 16 * vector else 1
        tiles.append((bags, columns, pieces, max(VECTORS_IN_FLIGHT // vectors_held, 1), dtype))
    block = 8 if gpu == INTERPRETER else SAMPLES_IN_BLOCK
    return LookupTiles._make([*zip(*tiles, strict=True), block, warps, threads])


def id_tile(widest: int, gpu: Gpu) -> tuple[int, int]:
    """Rows and columns, for the kernels in which a row of a tile is one id."""
    columns = min(next_power_of_two(widest), 128)
    return (32 if gpu == INTERPRETER else min(4096 // columns, 256)), columns


@functools.cache
def update_tiles(kinds: tuple[Kind, ...], element_states: int, gpu: Gpu) -> list[UpdateTiles]:
    """A rule needs whole rows. One warp holds those of all but the widest tables, and so waits for no other."""
    narrow = sum(kind.columns <= WIDEST_FOR_ONE_WARP for kind in kinds)
    short_run, launches = 2 if gpu == INTERPRETER else SHORT_RUN, []
    for first, group, warps in ((0, kinds[:narrow], 1), (narrow, kinds[narrow:], 8)):
        if group:
            columns, dtypes = zip(*group, strict=True)
            runs, entries, seams = (
                tuple(_rows(_threads(warps, gpu) * held, own, MOST_ROWS, gpu) for own in columns)
                for held in (8 if element_states else 16, 32, 64)
            )
            widest = kinds[-1].columns
            launches.append(UpdateTiles(runs, entries, seams, columns, dtypes, first, widest, short_run, warps))
    return launches


def chunk_length(entries: int, gpu: Gpu) -> int:
    """Long chunks leave fewer seams, but there must be enough to keep every processor busy to the end."""
    if gpu == INTERPRETER:
        return 16
    return LONGEST_CHUNK if entries >= 64 * LONGEST_CHUNK * gpu.sms else LONGEST_CHUNK // 2
