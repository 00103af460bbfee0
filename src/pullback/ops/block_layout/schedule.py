"""A layout's schedule: a *work tile* for each program. Attention and the sparse matmuls take the same schedules.

A program keeps a *stationary* tile along one axis, and its mainloop *streams* tiles along the other. Both are made of
*runs*: a block, or as much of one as fits. So a stationary tile of 64 holds four block rows of 16, and each step
gathers four block columns that any of them stores.

    entries   the streamed runs, ascending: `position << 4`, with bit j set if the j-th stationary run stores it
    records   for each head and work tile, the fields below

A tile that runs out is filled with runs that lie past the end. A long mainloop is split into *parts*, as in split-K.
Parts come first among the records, so a part's number is also where its partial result goes.
"""

from typing import Any, NamedTuple

import numpy as np

from pullback.ops.block_layout.structure import Array, Structure
from pullback.runtime.device import Gpu
from pullback.runtime.sizes import ceil_div, next_power_of_two, round_up
from pullback.runtime.symbols import pinned
from pullback.runtime.trees import mapped

FIRST_ENTRY, STEPS, PART, PARTS, STARTS = range(5)  # STARTS is where each stationary run starts, ascending
MOST_RUNS = 8
MOST_PARTS = 32
PROGRAMS_PER_SM = 4
LEAST_PART = 1024  # streamed elements; a shorter part would cost more to combine than to compute


class Tiling(NamedTuple):
    by_column: bool  # whether columns are stationary and rows are streamed
    tile: int
    step: int
    most_steps: int  # in a part, unless that takes more than MOST_PARTS
    lengths: tuple[int, int]  # rows and columns; the last block may reach past them
    window: tuple[int | None, int | None] = (None, None)  # the least and the most of column - row that is needed
    group: int = 1  # neighbouring heads that one program takes in turn, with the same stationary tile
    with_blocks: bool = False

    def coarsened(self) -> "Tiling":
        """Runs start at multiples of 16, so neighbouring lengths can share tables, and a launch plan."""
        (rows, columns), (least, most) = self.lengths, self.window
        window = None if least is None else least // 16 * 16, None if most is None else (most - 1) // 16 * 16 + 1
        lengths = round_up(rows, 16), round_up(columns, 16)
        coarse: Tiling = mapped(pinned, self._replace(lengths=lengths, window=window))
        return coarse


class Tables(NamedTuple):
    records: Any
    entries: Any
    blocks: Any  # for each entry and stationary run, its block's place in a compressed tensor, or -1
    parts: int  # no work tile from this one on is a part,
    leading: int  # or from this one on, long
    most_parts: int


class _Runs(NamedTuple):
    """The stored blocks, cut to the size of runs."""

    head: Array
    stationary: Array  # in runs
    streamed: Array  # in elements
    block: Array


def most_steps_for(structure: Structure, matrices: int, tile: int, step: int, gpu: Gpu) -> int:
    """A mainloop may last while the rest keep the GPU busy. A power of two, so that few batch sizes need tables."""
    if gpu.backend == "interpreter":
        return 3
    steps = matrices * structure.count * structure.block**2 // (structure.heads * tile * step)
    return next_power_of_two(max(steps // (PROGRAMS_PER_SM * gpu.sms), LEAST_PART // step))


def build_schedule(structure: Structure, tiling: Tiling) -> Tables:
    axis, block = int(tiling.by_column), structure.block
    stationary_run, streamed_run = min(block, tiling.tile), min(block, tiling.step)
    per_tile, per_step = tiling.tile // stationary_run, tiling.step // streamed_run
    ends = structure.rows * block, structure.columns * block
    runs, span = _runs(structure, tiling, stationary_run, streamed_run), ends[1 - axis]
    stationary_count = ceil_div(tiling.lengths[axis], stationary_run)
    tiles = ceil_div(stationary_count, per_tile)

    def steps_of(order: Array) -> tuple[Array, Array, Array]:
        tile, lane = np.divmod(order.argsort(-1)[runs.head // tiling.group, runs.stationary], per_tile)
        return *np.unique((runs.head * tiles + tile) * span + runs.streamed, return_inverse=True), lane

    orders = _orders(runs, structure.heads // tiling.group, tiling.group, tiles, per_tile)
    order, (visited, entry_of_run, lane) = min(((own, steps_of(own)) for own in orders), key=lambda x: len(x[1][0]))

    # Each tile's entries fill whole steps. The first step of all is empty, and serves work tiles that have no block.
    owner, position = np.divmod(visited, span)
    counts = np.bincount(owner, minlength=structure.heads * tiles)
    steps = -(-counts // per_step)
    first_step = 1 + steps.cumsum() - steps
    place = np.arange(len(visited)) + (first_step * per_step - (counts.cumsum() - counts))[owner]
    entries = np.full((1 + steps.sum()) * per_step, span << 4, dtype=np.int32)
    entries[place] = position << 4 | np.bincount(entry_of_run, 1 << lane, len(visited)).astype(np.int64)
    blocks = None
    if tiling.with_blocks:
        blocks = np.full((len(entries), per_tile), -1, dtype=np.int32)
        blocks[place[entry_of_run], lane] = runs.block

    starts = np.where(order < stationary_count, order * stationary_run, ends[axis]).reshape(-1, tiles, per_tile)
    by_family = zip(
        starts, first_step.reshape(-1, tiling.group, tiles), steps.reshape(-1, tiling.group, tiles), strict=True
    )
    families = [_records(*own, per_step, tiling.most_steps) for own in by_family]
    records = np.zeros(
        (len(families), tiling.group, max(own.shape[1] for own, _ in families), STARTS + MOST_RUNS), "i4"
    )
    records[..., STEPS], records[..., STARTS:] = 1, ends[axis]  # a head with fewer work tiles has empty ones
    for target, (own, _) in zip(records, families, strict=True):
        target[:, : own.shape[1], : own.shape[2]] = own
    records = records.reshape(structure.heads, *records.shape[2:])
    parts, leading = int((records[..., PARTS] > 1).sum(-1).max()), max(leading for _, leading in families)
    return Tables(records, entries, blocks, parts, leading, int(records[..., PARTS].max()))


def _runs(structure: Structure, tiling: Tiling, stationary_run: int, streamed_run: int) -> _Runs:
    block, (head, row, column) = structure.block, structure.places
    height, width = (streamed_run, stationary_run) if tiling.by_column else (stationary_run, streamed_run)
    row = row[:, None, None] * block + np.arange(0, block, height)[:, None]
    column = column[:, None, None] * block + np.arange(0, block, width)
    needed, (least, most) = (row < tiling.lengths[0]) & (column < tiling.lengths[1]), tiling.window
    if least is not None:
        needed &= column + width - 1 - row >= least
    if most is not None:
        needed &= column - (row + height - 1) <= most
    number, down, across = needed.nonzero()
    row, column = row[number, down, 0], column[number, 0, across]
    stationary, streamed = (column, row) if tiling.by_column else (row, column)
    return _Runs(head[number], stationary // stationary_run, streamed, number)


def _orders(runs: _Runs, families: int, group: int, tiles: int, per_tile: int) -> list[Array]:
    """Ways to deal the runs into tiles: as they lie, or with the global ones apart from those that would wait."""
    size = tiles * per_tile
    natural = np.broadcast_to(np.arange(size), (families, size))
    if per_tile == 1:
        return [natural]
    counts = np.bincount(runs.head // group * size + runs.stationary, minlength=families * size).reshape(families, size)
    apart = np.argsort(~_stands_out(counts), axis=-1, kind="stable")
    return [natural, np.sort(apart.reshape(families, tiles, per_tile)).reshape(families, size)]


def _stands_out(counts: Array) -> Array:
    stands_out: Array = counts > 2 * np.median(counts, axis=-1, keepdims=True)
    return stands_out


def _records(starts: Array, first_step: Array, steps: Array, per_step: int, most_steps: int) -> tuple[Array, int]:
    """Those of one group's heads, longest first, and how many are long."""
    totals = steps.sum(0)
    parts = np.clip(-(-totals // most_steps), 1, MOST_PARTS)
    is_long = _stands_out(totals) | (parts > 1)
    # Work tiles of a like length keep their order, so that neighbours find their blocks in L2.
    tile = np.lexsort((-np.ceil(2 * np.log2(totals + 1)), ~is_long, parts == 1))
    part = np.arange(parts.sum()) - np.repeat(parts[tile].cumsum() - parts[tile], parts[tile])
    tile = np.repeat(tile, parts[tile])
    start, end = (steps[:, tile] * (part + past) // parts[tile] for past in (0, 1))
    first_entry = np.where(end > start, first_step[:, tile] + start, 0) * per_step
    fields = np.broadcast_arrays(first_entry, np.maximum(end - start, 1), part, parts[tile], *starts[tile].T)
    return np.stack(fields, -1), int(is_long[tile].sum())
