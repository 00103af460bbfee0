"""The backward's second half: sum each row's gradient, and apply the rule to the row at once.

    g[row] = sum(scale * gradient[source] for the row's entries)

The sorted entries are cut into chunks of equal length, one a program, so skew does not unbalance them. A *run* is the
entries of one row. One that lies inside a chunk is summed and updated there. One that crosses a seam leaves a partial
sum in each chunk that it touches, and a second kernel adds those in order. No sum is atomic, so the bits repeat.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import records as field
from pullback.ops.embedding import rules_kernel, tiles
from pullback.ops.embedding.bank import Bank, fingerprint
from pullback.ops.embedding.call import Pullback, Update
from pullback.ops.embedding.entries import VETO, Sorted, sort_entries
from pullback.ops.embedding.records import Description, Records, describe, of_table, table_of_key
from pullback.ops.embedding.rows import MAX_GRADIENT, Form, Optimizer, Table, load_rows, open_table, update_rows
from pullback.ops.embedding.rules import RULES
from pullback.runtime.device import current_gpu
from pullback.runtime.sizes import ceil_div

LONGEST_CHUNK = tl.constexpr(tiles.LONGEST_CHUNK)
# A chunk has two partial sums: of the run that came from the chunk before, and of one that starts here and goes on.
CONTINUED, STARTED = tl.constexpr(0), tl.constexpr(1)
# Each kernel reads one word of the clock and writes the other, so that all of its programs see the same step.
STEPS_DONE, THIS_STEP = tl.constexpr(0), tl.constexpr(1)
WIDEST_VECTOR = 4  # what fp32 gradients allow; 16-bit rows follow, or they would be held in another layout

chunks_kernel = triton.jit(do_not_specialize=["count", "length"])


class Chunk(NamedTuple):
    first: tl.tensor
    end: tl.tensor
    key_before: tl.tensor
    key_after: tl.tensor


class Scratch(NamedTuple):
    sources: Tensor
    scales: Tensor | None
    starts: Tensor  # [chunk, length + 1]
    partials: Tensor  # [chunk, 2, widest]


class Gradients(NamedTuple):
    base: tl.tensor
    sources: tl.tensor
    scales: tl.tensor | None
    factor: tl.tensor | None
    limit: tl.tensor


@triton.jit
def _own_chunk(keys: tl.tensor, count: tl.tensor, length: tl.tensor) -> Chunk:
    first = tl.program_id(0) * length
    end = tl.minimum(first + length, count)
    return Chunk(first, end, tl.load(keys + first - 1, first > 0, -1), tl.load(keys + end, end < count, -1))


@triton.jit
def _partial_sums(
    partials: tl.tensor, chunks: tl.tensor, which: tl.tensor, COLUMNS: tl.constexpr, WIDEST: tl.constexpr
) -> tl.tensor:
    return partials + ((chunks.to(tl.int64) * 2 + which) * WIDEST)[:, None] + tl.arange(0, COLUMNS)[None, :]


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
    if gradients.factor is not None:
        g *= gradients.factor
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
    ENTRIES: tl.constexpr = TILES.long_rows[KIND]
    short = tl.where(lengths <= TILES.short, lengths, 0)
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
    ROUNDS: tl.constexpr,
    RULE: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    KIND: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The chunk's runs from `first` to `end`, which are all of one table."""
    RUNS: tl.constexpr = TILES.rows[KIND]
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
            sums = _partial_sums(scratch.partials, tl.program_id(0), which, COLUMNS, TILES.widest)
            tl.store(sums, g, ((runs < end) & ~is_whole)[:, None])
        update_rows(table, rows, is_whole, old, g, ROUNDS, RULE, FORM)


@chunks_kernel
def update_kernel(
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
    lowest, no_row = tl.load(entries.keys), of_table(records, field.END_KEY, LAYOUT.table_slots - 1, LAYOUT)
    happens = (lowest != VETO) & (lowest < no_row)
    step = tl.load(optimizer.clock + STEPS_DONE) + happens
    tl.store(optimizer.clock + THIS_STEP, step, tl.program_id(0) == 0)

    factor = None if optimizer.factor is None else tl.load(optimizer.factor)
    limit = tl.load(optimizer.settings + MAX_GRADIENT)
    gradients = Gradients(entries.gradient, scratch.sources, scratch.scales, factor, limit)
    chunk = _own_chunk(entries.keys, count, length)
    no_row = no_row.to(entries.keys.dtype.element_ty)
    keys = _list_runs(entries, scratch, chunk, no_row)
    first, key = 0, tl.load(entries.keys + chunk.first)
    while happens & (key < no_row):
        number = table_of_key(records, key, LAYOUT)
        is_reached = keys < of_table(records, field.END_KEY, number, LAYOUT).to(keys.dtype)
        end, key = tl.sum(is_reached.to(tl.int32)), tl.min(tl.where(is_reached, no_row, keys))
        kind = of_table(records, field.KIND, number, LAYOUT) - TILES.first_kind
        for k in tl.static_range(len(TILES.rows)):
            if kind == k:
                table = open_table(records, number, optimizer, step, TILES.dtypes[k], FORM, LAYOUT)
                _update_runs(gradients, entries.keys, scratch, chunk, first, end, table, optimizer.seed is not None, RULE, FORM, TILES, k, LAYOUT)
        first = end


@triton.jit
def _sum_across_seams(
    keys: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    key: tl.tensor,
    partials: tl.tensor,
    TILES: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = TILES.seam_rows[KIND]
    COLUMNS: tl.constexpr = TILES.columns[KIND]
    total = tl.load(_partial_sums(partials, tl.program_id(0), tl.full([1], STARTED, tl.int32), COLUMNS, TILES.widest))
    next_chunk, goes_on = tl.program_id(0) + 1, True
    while goes_on:
        chunks = next_chunk + tl.arange(0, ROWS)
        continues = tl.load(keys + chunks * length, chunks * length < count, -1) == key
        sums = tl.load(_partial_sums(partials, chunks, CONTINUED, COLUMNS, TILES.widest), continues[:, None], 0.0)
        total += tl.sum(sums, 0, keep_dims=True)
        next_chunk += ROWS
        goes_on = tl.load(keys + next_chunk * length, next_chunk * length < count, -1) == key
    return total


@chunks_kernel
def seams_kernel(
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
    """Update the row whose run starts in this program's chunk and crosses its end, if there is one."""
    step = tl.load(optimizer.clock + THIS_STEP)
    tl.store(optimizer.clock + STEPS_DONE, step, tl.program_id(0) == 0)

    chunk = _own_chunk(entries.keys, count, length)
    key, no_row = tl.load(entries.keys + chunk.end - 1), of_table(records, field.END_KEY, LAYOUT.table_slots - 1, LAYOUT)
    if (tl.load(entries.keys) != VETO) & (key < no_row) & (key == chunk.key_after) & (key != chunk.key_before):
        number = table_of_key(records, key, LAYOUT)
        kind = of_table(records, field.KIND, number, LAYOUT) - TILES.first_kind
        for k in tl.static_range(len(TILES.rows)):
            if kind == k:
                table = open_table(records, number, optimizer, step, TILES.dtypes[k], FORM, LAYOUT)
                row, wanted = tl.full([1], key - table.first_key, tl.uint32), tl.full([1], True, tl.int1)
                old = load_rows(table, row, wanted, TILES.columns[k], FORM)
                g = _sum_across_seams(entries.keys, count, length, key, scratch.partials, TILES, k)
                update_rows(table, row, wanted, old, g, optimizer.seed is not None, RULE, FORM)


def _apply(entries: Sorted, description: Description, update: Update) -> None:
    gpu, count, rule = current_gpu(), len(entries.keys), update.rule
    length, widest = tiles.chunk_length(count, gpu), description.kinds[-1].columns
    programs = ceil_div(count, length)
    padded = programs * length + tiles.SHORTEST_CHUNK
    scratch = Scratch(
        entries.sources.new_empty(padded),
        None if entries.scales is None else entries.scales.new_empty(padded),
        entries.keys.new_empty((programs, length + 1), dtype=torch.int32),
        entries.keys.new_empty((programs, 2, widest), dtype=torch.float32),
    )
    optimizer = Optimizer(update.settings, update.clock, update.seed, update.factor)

    is_per_row = [extent == "row" for extent in rule.states.values()]
    row_states = sum(flag << number for number, flag in enumerate(is_per_row))
    form = Form(len(update.values), len(is_per_row), row_states, update.max_gradient is not None, update.max_norm is not None)
    shared = (entries, count, length, description.records, optimizer, scratch, rule.kernel or getattr(rules_kernel, rule.name), form)
    launches = tiles.update_tiles(description.kinds, is_per_row.count(False), gpu)
    for kernel, own_tiles in itertools.product((update_kernel, seams_kernel), launches):
        kernel[(programs,)](*shared, own_tiles, description.layout, num_warps=own_tiles.warps, maxnreg=tiles.REGISTERS if kernel is update_kernel else tiles.SEAM_REGISTERS)


def update_tables(bank: Bank, tables: Sequence[Tensor], pullbacks: Sequence[Pullback], update: Update) -> None:
    states = tuple([own if own is None else tuple([state.data_ptr() for state in own]) for own in update.states])
    description = bank.uploads.get(
        (bank.checked, states), tables[0].device, lambda: describe(bank.schema, tables, update.states, WIDEST_VECTOR)
    )
    _apply(sort_entries(bank, description, pullbacks, update.veto), description, update)


def row_gradients(
    bank: Bank, tables: Sequence[Tensor], pullback: Pullback, wanted: Sequence[bool]
) -> list[tuple[int, Tensor, Tensor]]:
    """Sum with SGD at a rate of -1, into tables of zeros that hold only the rows in the batch. It waits for the GPU."""
    states = [() if want else None for want in wanted]
    description = describe(bank.schema, tables, states, WIDEST_VECTOR)
    entries = sort_entries(bank, description, [pullback], veto=None)
    keys, ranks = entries.keys.unique_consecutive(return_inverse=True)
    bounds = torch.searchsorted(keys, keys.new_tensor(description.first_keys)).tolist()
    if bounds[0] > 0:  # vetoed
        bounds = [0] * len(bounds)
    rows = [keys[start:end].long() - first for (start, end), first in zip(itertools.pairwise(bounds), description.first_keys, strict=False)]
    sums = [keys.new_zeros((len(own), width), dtype=torch.float32) for own, width in zip(rows, bank.schema.widths, strict=True)]

    settings, clock = keys.new_full((3,), -1, dtype=torch.float32), keys.new_zeros(2, dtype=torch.int64)
    addition = Update(RULES["sgd"], states, [-1], None, None, settings, clock, None)
    _apply(entries._replace(keys=ranks), describe(bank.schema, sums, states, description.layout.alignment), addition)
    return [(table, rows[table], sums[table]) for table, want in enumerate(wanted) if want]
