"""The lookup.

    out[bag] = mean_scale * sum(weights[i] * table[ids[i]] for i in the bag)

With pooling, a program owns a few bags of one feature and loops over their ids in parallel. Without (FBGEMM's "nobag"),
it owns a few ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.tables import LOOKUP_VECTOR, CheckedTables
from pullback.ops.embedding.triton import heuristics
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.bags import (
    Bags,
    PlannedBatch,
    VariableBatch,
    bags_kernel,
    check_bounds,
    find_bad_bag,
    first_bag,
    load_rows,
    locate,
    mean_scale_of,
    out_offset_of,
    out_pointers,
    planned_batch,
    pooled_bags_of,
    span,
    without_padding,
)
from pullback.ops.embedding.triton.cache import fetch, slot_map_of
from pullback.ops.embedding.triton.metadata import (
    Metadata,
    TableInfo,
    aligned,
    kinds_of,
    of_feature,
    of_table,
    pointer_of,
    row_start,
    start_of_weights,
    table_info,
    width_of,
)
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import upload


class Lookup(NamedTuple):
    info: TableInfo
    config: heuristics.LookupConfig
    work_tiles: Tensor  # for each program of one block of samples: its feature, and its number within the feature
    bounds_errors: tuple[Tensor, Tensor]


@triton.jit
def _report_bad_ids(
    bounds_errors: tl.tuple,
    feature: tl.tensor,
    table: tl.tensor,
    given: tl.tensor,
    is_bad: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    reports, counts = bounds_errors
    if TRAITS.reports_bad_ids:
        tl.store(reports + feature + tl.zeros(given.shape, tl.int32), given, is_bad)
    else:
        # Skipped ids may be padding, and many. So there is one atomic for each table, not for each id.
        counted = tl.max(tl.where(is_bad, table, -1))
        while counted >= 0:
            tl.atomic_add(counts + counted, tl.sum((is_bad & (table == counted)).to(tl.int64)), sem="relaxed")
            counted = tl.max(tl.where(is_bad & (table < counted), table, -1))


@triton.jit
def _pool(
    bags: Bags,
    metadata: Metadata,
    bounds_errors: tl.tuple,
    out: tl.tensor,
    feature: tl.tensor,
    tile: tl.tensor,
    CONFIG: tl.constexpr,
    KIND: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    BAGS: tl.constexpr = CONFIG.bags[KIND]
    PIECES: tl.constexpr = CONFIG.pieces[KIND]
    PIECE: tl.constexpr = CONFIG.columns[KIND] // PIECES
    UNROLL: tl.constexpr = CONFIG.unroll[KIND]
    SCANNED: tl.constexpr = CONFIG.threads
    table = of_feature(metadata, field.TABLE, feature, TRAITS)
    rows, width = of_table(metadata, field.ROWS, table, TRAITS), width_of(metadata, table, TRAITS)
    columns = tl.arange(0, PIECES)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    values = pointer_of(metadata, field.ADDRESS, table, CONFIG.dtypes[KIND], TRAITS) + columns

    first = first_bag(bags, feature) + tile * BAGS
    end = tl.minimum(first + BAGS, first_bag(bags, feature + 1))
    bag = first + tl.arange(0, BAGS)
    start, length, is_valid = span(bags, bag, bag + 1, bag < end)

    # The bounds check takes a thread for each id, and prefetches the ids for the main loop.
    all_start, all_length, _ = span(bags, first, end, first < end)
    for done in range(0, all_length, SCANNED):
        scanned = done + tl.arange(0, SCANNED)
        listed = tl.load(bags.ids + all_start + scanned, scanned < all_length, 0)
        _report_bad_ids(
            bounds_errors, feature, table, listed, check_bounds(listed, rows, scanned < all_length, TRAITS)[2], TRAITS
        )

    total = tl.zeros([BAGS, PIECES, PIECE], tl.float32)
    for done in range(0, tl.max(length), UNROLL):
        loaded = ()  # all loads are issued before the first is used
        for ahead in tl.static_range(UNROLL):
            in_bag = done + ahead < length
            row, exists, _is_bad = check_bounds(
                tl.load(bags.ids + (start + done) + ahead, in_bag), rows, in_bag, TRAITS
            )
            exists = without_padding(metadata, table, row, exists, TRAITS)
            wanted = exists[:, None, None] & (columns < width)
            starts = start_of_weights(metadata, table, row, exists, row_start(row, width), TRAITS)
            vector = tl.load(values + starts[:, None, None], wanted, 0.0)
            weight = 1.0
            if bags.weights is not None:
                weight = tl.load(bags.weights + (start + done) + ahead, exists, 0.0).to(tl.float32)[:, None, None]
            loaded += ((vector, weight),)
        for ahead in tl.static_range(UNROLL):
            total += loaded[ahead][0].to(tl.float32) * loaded[ahead][1]

    total *= mean_scale_of(bags, metadata, feature, bag, length, TRAITS)[:, None, None]
    out_offsets = aligned(out_offset_of(bags, metadata, feature, bag, bag < end, TRAITS), TRAITS)
    tl.store(out + out_offsets[:, None, None] + columns, total, (bag < end)[:, None, None] & (columns < width))
    tl.store(bounds_errors[0] + TRAITS.features + tl.zeros_like(bag), bag + 1, ~is_valid)


@bags_kernel
def pullback_emb_fwd(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    vbe: VariableBatch | None,
    paddings: tl.tensor | None,
    metadata: Metadata,
    work_tiles: tl.tensor,
    bounds_errors: tl.tuple,
    out: tl.tensor,
    CONFIG: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, vbe, paddings)
    # Programs of one feature run together, so that its popular rows stay in cache.
    blocks = tl.cdiv(batch_size, CONFIG.block)
    work_tile = work_tiles + 2 * (tl.program_id(0) // blocks)
    feature, tile = (
        tl.load(work_tile).to(tl.int32),
        tl.load(work_tile + 1).to(tl.int32) * blocks + tl.program_id(0) % blocks,
    )
    kind = of_table(metadata, field.KIND, of_feature(metadata, field.TABLE, feature, TRAITS), TRAITS)
    for number in tl.static_range(len(CONFIG.bags)):
        if len(CONFIG.bags) == 1 or kind == number:
            _pool(bags, metadata, bounds_errors, out, feature, tile, CONFIG, number, TRAITS)


@bags_kernel
def pullback_emb_fwd_nobag(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    vbe: VariableBatch | None,
    paddings: tl.tensor | None,
    metadata: Metadata,
    bounds_errors: tl.tuple,
    out: tl.tensor,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPES: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, vbe, paddings)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    located = locate(bags, metadata, positions, TRAITS)
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        values, _ = load_rows(metadata, located, columns, DTYPES, TRAITS)
        if weights is not None:
            values *= tl.load(weights + positions, located.exists, 0.0).to(tl.float32)[:, None]
        present = (positions < id_count)[:, None] & (columns < WIDTH)[None, :]
        tl.store(out_pointers(out, located.out_offset, columns, TRAITS), values, present)

    bad_bag = find_bad_bag(bags, TRAITS)
    tl.store(bounds_errors[0] + TRAITS.features, bad_bag, bad_bag != 0)
    _, _, is_bad = check_bounds(
        located.given, of_table(metadata, field.ROWS, located.table, TRAITS), located.exists, TRAITS
    )
    _report_bad_ids(bounds_errors, located.feature, located.table, located.given, is_bad, TRAITS)


def prepare_lookup(checked: CheckedTables) -> Lookup:
    def build() -> Lookup:
        gpu = current_gpu()
        states = [None] * len(checked.schema.names)
        info = table_info(checked.schema, checked.memory, states, LOOKUP_VECTOR, slot_map_of(checked))
        config = heuristics.lookup_config(info.kinds, info.traits.alignment, gpu)
        table_kinds = [info.kinds.index(kind) for kind in kinds_of(checked.schema, checked.memory)]
        work_tiles = [
            (feature, number)
            for feature, table in enumerate(checked.schema.features)
            for number in range(config.block // config.bags[table_kinds[table]])
        ]
        return Lookup(info, config, upload(work_tiles, checked.device), checked.bounds_errors.buffers(checked.device))

    return checked.uploads.get("lookup", checked.device, build)


def forward(checked: CheckedTables, tables: Sequence[Tensor], batch: Batch, out: Tensor) -> None:
    planned = planned_batch(checked, batch)
    if checked.cache is not None:
        fetch(checked, tables, planned)
    _launch(checked, planned, out)


@with_plans
def _launch(checked: CheckedTables, batch: PlannedBatch, out: Tensor) -> None:
    info, config, work_tiles, bounds_errors = opaque(prepare_lookup, checked)
    metadata, traits, gpu = info.metadata(), info.traits, current_gpu()
    bags = pooled_bags_of(batch, metadata, traits, out)
    if traits.is_pooled:
        programs = len(work_tiles) * ceil_div(bags.batch_size, config.block)
        launch(
            pullback_emb_fwd,
            programs,
            *bags,
            metadata,
            work_tiles,
            bounds_errors,
            out,
            config,
            traits,
            num_warps=config.warps,
        )
    else:
        width = out.shape[1]
        ids, columns = heuristics.id_tile(width, gpu)
        programs = max(ceil_div(bags.id_count, ids), 1)  # the offsets are checked even if there are no ids
        launch(
            pullback_emb_fwd_nobag,
            programs,
            *bags,
            metadata,
            bounds_errors,
            out,
            ids,
            columns,
            width,
            info.dtypes,
            traits,
        )
