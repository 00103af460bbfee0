"""Sum the gradient of each run in a chunk, and apply the rule to its row at once.

    g[row] = sum(scale * gradient[source] for the row's entries)

A program first lists its chunk's runs. Then it takes them a few at a time, table by table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.ops.embedding import records as field
from pullback.ops.embedding.chunks import (
    CONTINUED,
    STARTED,
    STEPS_DONE,
    THIS_STEP,
    Chunk,
    Scratch,
    Sorted,
    chunks_kernel,
    own_chunk,
    partial_sums,
)
from pullback.ops.embedding.entries import VETO
from pullback.ops.embedding.records import Records, key_of_no_row, of_table, table_of_key
from pullback.ops.embedding.rows import MAX_GRADIENT, Optimizer, Table, load_rows, open_table, update_rows
from pullback.ops.embedding.triton import heuristics as tiles

LONGEST_CHUNK = tl.constexpr(tiles.LONGEST_CHUNK)


class Gradients(NamedTuple):
    base: tl.tensor
    sources: tl.tensor
    scales: tl.tensor | None
    limit: tl.tensor


@triton.jit
def _list_runs(entries: Sorted, scratch: Scratch, chunk: Chunk, no_row: tl.tensor) -> tl.tensor:
    """Put the chunk's sources and scales in sorted order, and list where its runs start. Returns the runs' keys."""
    positions = chunk.first + tl.arange(0, LONGEST_CHUNK)
    present = positions < chunk.end
    keys, origins = tl.load(entries.keys + positions, present), tl.load(entries.order + positions, present)
    tl.store(scratch.sources + positions, tl.load(entries.sources + origins, present), present)
    if entries.scales is not None:
        tl.store(scratch.scales + positions, tl.load(entries.scales + origins, present), present)
    opens = present & (keys != tl.load(entries.keys + positions - 1, present & (positions > chunk.first), -1))
    starts = scratch.starts + chunk.first + tl.program_id(0)
    tl.store(starts + tl.cumsum(opens.to(tl.int32)) - 1, positions, opens)
    tl.store(starts + tl.sum(opens.to(tl.int32)), chunk.end)
    tl.debug_barrier()
    return tl.where(opens, keys, no_row)


@triton.jit
def _terms(
    gradients: Gradients,
    positions: tl.tensor,
    present: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    FORM: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The entries' scaled gradients. The scratch is padded, so that it is read without a mask."""
    columns = tl.arange(0, COLUMNS)[None, :]
    sources = tl.load(gradients.sources + positions).to(tl.int64) * LAYOUT.alignment
    g = tl.load(gradients.base + sources[:, None] + columns, present[:, None] & (columns < width), 0.0).to(tl.float32)
    if FORM.clips:
        g = tl.clamp(g, -gradients.limit, gradients.limit, propagate_nan=tl.PropagateNan.ALL)
    if gradients.scales is not None:
        g *= tl.where(present, tl.load(gradients.scales + positions), 0.0)[:, None]
    return g


@triton.jit
def _sum_runs(
    gradients: Gradients,
    starts: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    KIND: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Short runs are summed side by side, an entry of each at a time. Long ones take turns, a tile at a time."""
    COLUMNS: tl.constexpr = TILES.columns[KIND]
    ENTRIES: tl.constexpr = TILES.entries[KIND]
    short = tl.where(lengths <= TILES.short_run, lengths, 0)
    g = _terms(gradients, starts, short > 0, width, COLUMNS, FORM, LAYOUT)
    for done in range(1, tl.max(short)):
        g += _terms(gradients, starts + done, done < short, width, COLUMNS, FORM, LAYOUT)

    start = tl.max(tl.where(lengths > short, starts, -1))
    while start >= 0:
        end = start + tl.max(tl.where(starts == start, lengths, 0))
        total = tl.zeros([1, COLUMNS], tl.float32)
        for tile in range(start // ENTRIES, tl.cdiv(end, ENTRIES)):
            positions = tile * ENTRIES + tl.arange(0, ENTRIES)
            present = (positions >= start) & (positions < end)
            total += tl.sum(_terms(gradients, positions, present, width, COLUMNS, FORM, LAYOUT), 0, keep_dims=True)
        g = tl.where((starts == start)[:, None], total, g)
        start = tl.max(tl.where((lengths > short) & (starts < start), starts, -1))
    return g


@triton.jit
def _update_runs(
    gradients: Gradients,
    sorted_keys: tl.tensor,
    scratch: Scratch,
    chunk: Chunk,
    first: tl.tensor,
    end: tl.tensor,
    table: Table,
    RULE: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    KIND: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The chunk's runs from `first` to `end`, which are all of one table."""
    RUNS: tl.constexpr = TILES.runs[KIND]
    COLUMNS: tl.constexpr = TILES.columns[KIND]
    listed = scratch.starts + chunk.first + tl.program_id(0)
    for run in range(first, end, RUNS):
        runs = run + tl.arange(0, RUNS)
        starts = tl.load(listed + tl.minimum(runs, end))
        lengths = tl.load(listed + tl.minimum(runs + 1, end)) - starts
        keys = tl.load(sorted_keys + starts, runs < end, -1)
        is_whole = (runs < end) & (keys != chunk.key_before) & (keys != chunk.key_after)
        rows = (keys - table.first_key).to(tl.uint32)
        old = load_rows(table, rows, is_whole, COLUMNS, FORM)
        g = _sum_runs(gradients, starts, lengths, table.width, FORM, TILES, KIND, LAYOUT)
        if (run == first) | (run + RUNS >= end):
            which = tl.where(keys == chunk.key_before, CONTINUED, STARTED)
            sums = partial_sums(scratch.partials, tl.program_id(0), which, COLUMNS, TILES.widest)
            tl.store(sums, g, ((runs < end) & ~is_whole)[:, None])
        if scratch.squares is None:
            update_rows(table, rows, is_whole, old, g, RULE, FORM)
        else:
            tl.store(scratch.squares + starts, tl.sum(g * g, 1), is_whole)


@chunks_kernel
def runs_kernel(
    entries: Sorted,
    count: tl.tensor,
    length: tl.tensor,
    records: Records,
    optimizer: Optimizer,
    scratch: Scratch,
    RULE: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    lowest, no_row = tl.load(entries.keys), key_of_no_row(records, LAYOUT)
    happens = (lowest != VETO) & (lowest < no_row)
    step = tl.load(optimizer.clock + STEPS_DONE) + happens
    tl.store(optimizer.clock + THIS_STEP, step, tl.program_id(0) == 0)

    limit = tl.load(optimizer.settings + MAX_GRADIENT)
    gradients = Gradients(entries.gradient, scratch.sources, scratch.scales, limit)
    chunk = own_chunk(entries.keys, count, length)
    no_row = no_row.to(lowest.dtype)
    keys = _list_runs(entries, scratch, chunk, no_row)
    first, key = 0, tl.load(entries.keys + chunk.first)
    while happens & (key < no_row):
        number = table_of_key(records, key, LAYOUT)
        is_reached = keys < of_table(records, field.END_KEY, number, LAYOUT).to(keys.dtype)
        end, key = tl.sum(is_reached.to(tl.int32)), tl.min(tl.where(is_reached, no_row, keys))
        kind = of_table(records, field.KIND, number, LAYOUT) - TILES.first_kind
        for k in tl.static_range(len(TILES.runs)):
            if kind == k:
                table = open_table(records, number, optimizer, step, TILES.dtypes[k], FORM, LAYOUT)
                _update_runs(gradients, entries.keys, scratch, chunk, first, end, table, RULE, FORM, TILES, k, LAYOUT)
        first = end
