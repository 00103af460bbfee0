"""Add the partial sums of each run that crosses a seam, and apply the rule to its row.

The run belongs to the program of the chunk in which it starts.
"""

import triton
import triton.language as tl

from pullback.ops.embedding import records as field
from pullback.ops.embedding.chunks import (
    CONTINUED,
    STARTED,
    STEPS_DONE,
    THIS_STEP,
    Scratch,
    Sorted,
    chunks_kernel,
    own_chunk,
    partial_sums,
)
from pullback.ops.embedding.entries import VETO
from pullback.ops.embedding.records import Records, key_of_no_row, of_table, table_of_key
from pullback.ops.embedding.rows import Optimizer, load_rows, open_table, update_rows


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
    ROWS: tl.constexpr = TILES.seams[KIND]
    COLUMNS: tl.constexpr = TILES.columns[KIND]
    total = tl.load(partial_sums(partials, tl.program_id(0), tl.full([1], STARTED, tl.int32), COLUMNS, TILES.widest))
    next_chunk, goes_on = tl.program_id(0) + 1, True
    while goes_on:
        chunks = next_chunk + tl.arange(0, ROWS)
        continues = tl.load(keys + chunks * length, chunks * length < count, -1) == key
        sums = tl.load(partial_sums(partials, chunks, CONTINUED, COLUMNS, TILES.widest), continues[:, None], 0.0)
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
    step = tl.load(optimizer.clock + THIS_STEP)
    tl.store(optimizer.clock + STEPS_DONE, step, tl.program_id(0) == 0)

    chunk = own_chunk(entries.keys, count, length)
    key, no_row = tl.load(entries.keys + chunk.end - 1), key_of_no_row(records, LAYOUT)
    if (tl.load(entries.keys) != VETO) & (key < no_row) & (key == chunk.key_after) & (key != chunk.key_before):
        number = table_of_key(records, key, LAYOUT)
        kind = of_table(records, field.KIND, number, LAYOUT) - TILES.first_kind
        for k in tl.static_range(len(TILES.runs)):
            if kind == k:
                table = open_table(records, number, optimizer, step, TILES.dtypes[k], FORM, LAYOUT)
                row, wanted = tl.full([1], key - table.first_key, tl.uint32), tl.full([1], True, tl.int1)
                old = load_rows(table, row, wanted, TILES.columns[k], FORM)
                g = _sum_across_seams(entries.keys, count, length, key, scratch.partials, TILES, k)
                if scratch.squares is None:
                    update_rows(table, row, wanted, old, g, RULE, FORM)
                else:
                    tl.store(scratch.squares + chunk.end - 1, tl.sum(g * g))
