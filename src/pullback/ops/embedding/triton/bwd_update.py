"""Sum the gradient of each segment in a chunk, and apply the rule to its row at once.

    g[row] = sum(scale * gradient[source] for the row's indices)

A program first lists its chunk's segments. Then it takes them a few at a time, table by table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.ops.embedding.triton import heuristics
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.apply_rule import (
    MAX_GRADIENT,
    Optimizer,
    Table,
    find_rows,
    load_rows,
    open_table,
    update_rows,
)
from pullback.ops.embedding.triton.metadata import Metadata, key_of_no_row, of_table, table_of_key
from pullback.ops.embedding.triton.segments import (
    CONTINUED,
    SKIP_UPDATE,
    STARTED,
    STEPS_DONE,
    THIS_STEP,
    Chunk,
    Scratch,
    SortedIndices,
    chunks_kernel,
    own_chunk,
    partial_sums,
)

LONGEST_CHUNK = tl.constexpr(heuristics.LONGEST_CHUNK)


class Gradients(NamedTuple):
    base: tl.tensor
    sources: tl.tensor
    scales: tl.tensor | None
    limit: tl.tensor


@triton.jit
def _list_segments(indices: SortedIndices, scratch: Scratch, chunk: Chunk, no_row: tl.tensor) -> tl.tensor:
    """Gather the chunk's sources and scales in sorted order, and list where its segments start. Returns their keys."""
    positions = chunk.first + tl.arange(0, LONGEST_CHUNK)
    present = positions < chunk.end
    keys, origins = tl.load(indices.keys + positions, present), tl.load(indices.order + positions, present)
    tl.store(scratch.sources + positions, tl.load(indices.sources + origins, present), present)
    if indices.scales is not None:
        tl.store(scratch.scales + positions, tl.load(indices.scales + origins, present), present)
    is_head = present & (keys != tl.load(indices.keys + positions - 1, present & (positions > chunk.first), -1))
    starts = scratch.starts + chunk.first + tl.program_id(0)
    tl.store(starts + tl.cumsum(is_head.to(tl.int32)) - 1, positions, is_head)
    tl.store(starts + tl.sum(is_head.to(tl.int32)), chunk.end)
    tl.debug_barrier()
    return tl.where(is_head, keys, no_row)


@triton.jit
def _load_gradients(
    gradients: Gradients,
    positions: tl.tensor,
    present: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    UPDATE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tl.tensor:
    """The scaled gradient of each index. The scratch is padded, so that it is read without a mask."""
    columns = tl.arange(0, COLUMNS)[None, :]
    sources = tl.load(gradients.sources + positions).to(tl.int64) * TRAITS.alignment
    g = tl.load(gradients.base + sources[:, None] + columns, present[:, None] & (columns < width), 0.0).to(tl.float32)
    if UPDATE.clips:
        g = tl.clamp(g, -gradients.limit, gradients.limit, propagate_nan=tl.PropagateNan.ALL)
    if gradients.scales is not None:
        g *= tl.where(present, tl.load(gradients.scales + positions), 0.0)[:, None]
    return g


@triton.jit
def _sum_segments(
    gradients: Gradients,
    starts: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    UPDATE: tl.constexpr,
    CONFIG: tl.constexpr,
    KIND: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tl.tensor:
    """Short segments are summed in parallel, one index of each at a time. Long ones take turns, a tile at a time."""
    COLUMNS: tl.constexpr = CONFIG.columns[KIND]
    IDS: tl.constexpr = CONFIG.ids[KIND]
    short = tl.where(lengths <= CONFIG.short_segment, lengths, 0)
    g = _load_gradients(gradients, starts, short > 0, width, COLUMNS, UPDATE, TRAITS)
    for done in range(1, tl.max(short)):
        g += _load_gradients(gradients, starts + done, done < short, width, COLUMNS, UPDATE, TRAITS)

    start = tl.max(tl.where(lengths > short, starts, -1))
    while start >= 0:
        end = start + tl.max(tl.where(starts == start, lengths, 0))
        total = tl.zeros([1, COLUMNS], tl.float32)
        for tile in range(start // IDS, tl.cdiv(end, IDS)):
            positions = tile * IDS + tl.arange(0, IDS)
            present = (positions >= start) & (positions < end)
            total += tl.sum(
                _load_gradients(gradients, positions, present, width, COLUMNS, UPDATE, TRAITS), 0, keep_dims=True
            )
        g = tl.where((starts == start)[:, None], total, g)
        start = tl.max(tl.where((lengths > short) & (starts < start), starts, -1))
    return g


@triton.jit
def _update_segments(
    gradients: Gradients,
    sorted_keys: tl.tensor,
    scratch: Scratch,
    chunk: Chunk,
    first: tl.tensor,
    end: tl.tensor,
    metadata: Metadata,
    table: Table,
    RULE: tl.constexpr,
    UPDATE: tl.constexpr,
    CONFIG: tl.constexpr,
    KIND: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """The chunk's segments from `first` to `end`, which are all of one table."""
    SEGMENTS: tl.constexpr = CONFIG.segments[KIND]
    COLUMNS: tl.constexpr = CONFIG.columns[KIND]
    listed = scratch.starts + chunk.first + tl.program_id(0)
    for segment in range(first, end, SEGMENTS):
        segments = segment + tl.arange(0, SEGMENTS)
        starts = tl.load(listed + tl.minimum(segments, end))
        lengths = tl.load(listed + tl.minimum(segments + 1, end)) - starts
        keys = tl.load(sorted_keys + starts, segments < end, -1)
        is_whole = (segments < end) & (keys != chunk.key_before) & (keys != chunk.key_after)
        rows = find_rows(metadata, table, (keys - table.first_key).to(tl.uint32), is_whole, TRAITS)
        old = load_rows(metadata, table, rows, COLUMNS, UPDATE, TRAITS)
        g = _sum_segments(gradients, starts, lengths, table.width, UPDATE, CONFIG, KIND, TRAITS)
        if (segment == first) | (segment + SEGMENTS >= end):
            which = tl.where(keys == chunk.key_before, CONTINUED, STARTED)
            sums = partial_sums(scratch.partials, tl.program_id(0), which, COLUMNS, CONFIG.widest)
            tl.store(sums, g, ((segments < end) & ~is_whole)[:, None])
        if scratch.squares is None:
            update_rows(metadata, table, rows, old, g, RULE, UPDATE, TRAITS)
        else:
            tl.store(scratch.squares + starts, tl.sum(g * g, 1), is_whole)


@chunks_kernel
def pullback_emb_bwd_update(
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
    lowest, no_row = tl.load(indices.keys), key_of_no_row(metadata, TRAITS)
    happens = (lowest != SKIP_UPDATE) & (lowest < no_row)
    step = tl.load(optimizer.clock + STEPS_DONE) + happens
    tl.store(optimizer.clock + THIS_STEP, step, tl.program_id(0) == 0)

    limit = tl.load(optimizer.settings + MAX_GRADIENT)
    gradients = Gradients(indices.gradient, scratch.sources, scratch.scales, limit)
    chunk = own_chunk(indices.keys, count, length)
    no_row = no_row.to(lowest.dtype)
    keys = _list_segments(indices, scratch, chunk, no_row)
    first, key = 0, tl.load(indices.keys + chunk.first)
    while happens & (key < no_row):
        number = table_of_key(metadata, key, TRAITS)
        is_reached = keys < of_table(metadata, field.END_KEY, number, TRAITS).to(keys.dtype)
        end, key = tl.sum(is_reached.to(tl.int32)), tl.min(tl.where(is_reached, no_row, keys))
        kind = of_table(metadata, field.KIND, number, TRAITS) - CONFIG.first_kind
        for k in tl.static_range(len(CONFIG.segments)):
            if kind == k:
                table = open_table(metadata, number, optimizer, step, CONFIG.dtypes[k], UPDATE, TRAITS)
                _update_segments(
                    gradients,
                    indices.keys,
                    scratch,
                    chunk,
                    first,
                    end,
                    metadata,
                    table,
                    RULE,
                    UPDATE,
                    CONFIG,
                    k,
                    TRAITS,
                )
        first = end
