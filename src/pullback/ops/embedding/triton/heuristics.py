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
IDS_TO_LOCATE = 256  # for each program that linearises ids
SLOTS_RANKED_PER_ID = 2  # more would be closer to LRU, and make a longer sort

WIDEST_FOR_ONE_WARP = 512
LONGEST_CHUNK = 128
MOST_ROWS = 32
SHORT_SEGMENT = 4
# Without a cap, ptxas spends registers on the update at the cost of occupancy, and serialises the fix-up's loads.
UPDATE_REGISTERS = 128


class Kind(NamedTuple):
    columns: int
    dtype: tl.dtype


class LookupConfig(NamedTuple):
    """The tuples have an entry for each kind."""

    bags: tuple[int, ...]
    columns: tuple[int, ...]
    pieces: tuple[int, ...]  # of a row, that each thread reads a part of
    unroll: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    block: int  # the grid has a fixed number of programs for each block of so many samples
    warps: int
    threads: int


class UpdateConfig(NamedTuple):
    """For the kinds from `first_kind` on that one launch serves."""

    segments: tuple[int, ...]  # updated at once
    ids: tuple[int, ...]  # of a long segment, summed at once
    partials: tuple[int, ...]  # summed at once by the fix-up
    columns: tuple[int, ...]
    dtypes: tuple[tl.dtype, ...]
    first_kind: int
    widest: int  # of all kinds
    short_segment: int
    warps: int

    def options(self, gpu: Gpu) -> dict[str, Any]:
        return {"num_warps": self.warps} | ({"maxnreg": UPDATE_REGISTERS} if gpu.backend == "cuda" else {})


def _rows(elements: int, columns: int, most: int, gpu: Gpu) -> int:
    return 4 if gpu == INTERPRETER else min(max(elements // columns, 1), most)


def lookup_config(kinds: Sequence[Kind], alignment: int, gpu: Gpu) -> LookupConfig:
    """A thread takes two vectors: of one row, which halves the work on addresses, or of two if rows are narrow."""
    warps = 2 if kinds[-1].columns <= 1024 else 8
    threads, by_kind = gpu.threads(warps), []
    for columns, dtype in kinds:
        vector = min(128 // dtype.primitive_bitwidth, columns, max(alignment, 4))
        bags = _rows(2 * threads * vector, columns, SAMPLES_IN_BLOCK, gpu)
        vectors_held = max(bags * columns // (threads * vector), 2)
        pieces = 2 if columns >= 16 * vector else 1
        by_kind.append((bags, columns, pieces, max(VECTORS_IN_FLIGHT // vectors_held, 1), dtype))
    block = 8 if gpu == INTERPRETER else SAMPLES_IN_BLOCK
    return LookupConfig._make([*zip(*by_kind, strict=True), block, warps, threads])


def id_tile(widest: int, gpu: Gpu) -> tuple[int, int]:
    """Rows and columns, for the kernels in which a row of a tile is one id."""
    columns = min(next_power_of_two(widest), 128)
    return (32 if gpu == INTERPRETER else min(4096 // columns, 256)), columns


def copy_tile(pitches: Sequence[int], gpu: Gpu) -> tuple[int, tuple[int, ...]]:
    """Rows, and each array's columns of 16 bits, for moving rows between the cache and the host."""
    columns = tuple(min(next_power_of_two(pitch), 16 if gpu == INTERPRETER else 256) for pitch in pitches)
    return _rows(8192, max(columns), 256, gpu), columns


@functools.cache
def update_configs(kinds: tuple[Kind, ...], element_states: int, gpu: Gpu) -> list[UpdateConfig]:
    """A rule needs whole rows. One warp holds those of all but the widest tables, and so needs no block barrier."""
    narrow = sum(kind.columns <= WIDEST_FOR_ONE_WARP for kind in kinds)
    short_segment, configs = 2 if gpu == INTERPRETER else SHORT_SEGMENT, []
    for first, group, warps in ((0, kinds[:narrow], 1), (narrow, kinds[narrow:], 8)):
        if group:
            columns, dtypes = zip(*group, strict=True)
            segments, ids, partials = (
                tuple(_rows(gpu.threads(warps) * held, own, MOST_ROWS, gpu) for own in columns)
                for held in (8 if element_states else 16, 32, 64)
            )
            widest = kinds[-1].columns
            configs.append(UpdateConfig(segments, ids, partials, columns, dtypes, first, widest, short_segment, warps))
    return configs


def chunk_length(ids: int, gpu: Gpu) -> int:
    """Long chunks need fewer fix-ups, but there must be enough of them to keep every SM busy to the end."""
    if gpu == INTERPRETER:
        return 16
    return LONGEST_CHUNK if ids >= 64 * LONGEST_CHUNK * gpu.sms else LONGEST_CHUNK // 2
