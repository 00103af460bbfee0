"""The fix-up: add the partial sums of each segment that spans several chunks, and apply the rule to its row.

The segment belongs to the program of the chunk in which it starts.
"""

import triton
import triton.language as tl

from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.apply_rule import Optimizer, find_rows, load_rows, open_table, update_rows
from pullback.ops.embedding.triton.metadata import Metadata, key_of_no_row, of_table, table_of_key
from pullback.ops.embedding.triton.segments import (
    CONTINUED,
    SKIP_UPDATE,
    STARTED,
    STEPS_DONE,
    THIS_STEP,
    Scratch,
    SortedIndices,
    chunks_kernel,
    own_chunk,
    partial_sums,
)


@triton.jit
def _sum_partials(
    keys: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    key: tl.tensor,
    partials: tl.tensor,
    CONFIG: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = CONFIG.partials[KIND]
    COLUMNS: tl.constexpr = CONFIG.columns[KIND]
    total = tl.load(partial_sums(partials, tl.program_id(0), tl.full([1], STARTED, tl.int32), COLUMNS, CONFIG.widest))
    next_chunk, goes_on = tl.program_id(0) + 1, True
    while goes_on:
        chunks = next_chunk + tl.arange(0, ROWS)
        continues = tl.load(keys + chunks * length, chunks * length < count, -1) == key
        sums = tl.load(partial_sums(partials, chunks, CONTINUED, COLUMNS, CONFIG.widest), continues[:, None], 0.0)
        total += tl.sum(sums, 0, keep_dims=True)
        next_chunk += ROWS
        goes_on = tl.load(keys + next_chunk * length, next_chunk * length < count, -1) == key
    return total


@chunks_kernel
def pullback_emb_bwd_fixup(
    indices: SortedIndices,
    count: tl.tensor,
    length: tl.tensor,
    metadata: Metadata,
    optimizer: Optimizer,
    scratch: Scratch,
    RULE: tl.constexpr,
    UPDATE: tl.constexpr,
    CONFIG: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    step = tl.load(optimizer.clock + THIS_STEP)
    tl.store(optimizer.clock + STEPS_DONE, step, tl.program_id(0) == 0)

    chunk = own_chunk(indices.keys, count, length)
    key, no_row = tl.load(indices.keys + chunk.end - 1), key_of_no_row(metadata, TRAITS)
    if (tl.load(indices.keys) != SKIP_UPDATE) & (key < no_row) & (key == chunk.key_after) & (key != chunk.key_before):
        number = table_of_key(metadata, key, TRAITS)
        kind = of_table(metadata, field.KIND, number, TRAITS) - CONFIG.first_kind
        for k in tl.static_range(len(CONFIG.segments)):
            if kind == k:
                table = open_table(metadata, number, optimizer, step, CONFIG.dtypes[k], UPDATE, TRAITS)
                row, wanted = tl.full([1], key - table.first_key, tl.uint32), tl.full([1], True, tl.int1)
                rows = find_rows(metadata, table, row, wanted, TRAITS)
                old = load_rows(metadata, table, rows, CONFIG.columns[k], UPDATE, TRAITS)
                g = _sum_partials(indices.keys, count, length, key, scratch.partials, CONFIG, k)
                if scratch.squares is None:
                    update_rows(metadata, table, rows, old, g, RULE, UPDATE, TRAITS)
                else:
                    tl.store(scratch.squares + chunk.end - 1, tl.sum(g * g))
