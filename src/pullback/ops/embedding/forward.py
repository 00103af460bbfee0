"""The lookup.

    out[bag] = share * sum(weights[i] * table[ids[i]] for i in the bag)

With pooling, a program owns a few bags of one feature and walks their ids side by side. Without, it owns a few ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import records as field
from pullback.ops.embedding.bags import (
    Bags,
    Placed,
    Uneven,
    at_places,
    bags_kernel,
    bags_of,
    find_bad_bag,
    first_bag,
    load_rows,
    locate,
    place_of,
    placed,
    share_of,
    span,
    vet,
)
from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.records import (
    Description,
    Records,
    aligned,
    describe,
    kinds_of,
    of_feature,
    of_table,
    pointer_of,
    row_start,
    width_of,
)
from pullback.ops.embedding.snapshot import LOOKUP_VECTOR, Snapshot
from pullback.ops.embedding.triton import heuristics as tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import upload


class Lookup(NamedTuple):
    description: Description
    tiles: tiles.LookupTiles
    jobs: Tensor  # for each program that a block of samples needs: its feature, and its number within the feature
    faults: tuple[Tensor, Tensor]


@triton.jit
def _note_bad_ids(
    faults: tl.tuple, feature: tl.tensor, table: tl.tensor, given: tl.tensor, is_bad: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    reports, counts = faults
    if LAYOUT.reports_bad_ids:
        tl.store(reports + feature + tl.zeros(given.shape, tl.int32), given, is_bad)
    else:
        # Skipped ids may be padding, and many. So there is one addition for each table, not for each id.
        counted = tl.max(tl.where(is_bad, table, -1))
        while counted >= 0:
            tl.atomic_add(counts + counted, tl.sum((is_bad & (table == counted)).to(tl.int64)), sem="relaxed")
            counted = tl.max(tl.where(is_bad & (table < counted), table, -1))


@triton.jit
def _pool(
    bags: Bags,
    records: Records,
    faults: tl.tuple,
    out: tl.tensor,
    feature: tl.tensor,
    tile: tl.tensor,
    TILES: tl.constexpr,
    KIND: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    BAGS: tl.constexpr = TILES.bags[KIND]
    PIECES: tl.constexpr = TILES.pieces[KIND]
    PIECE: tl.constexpr = TILES.columns[KIND] // PIECES
    UNROLL: tl.constexpr = TILES.unroll[KIND]
    SCANNED: tl.constexpr = TILES.threads
    table = of_feature(records, field.TABLE, feature, LAYOUT)
    rows, width = of_table(records, field.ROWS, table, LAYOUT), width_of(records, table, LAYOUT)
    columns = tl.arange(0, PIECES)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    values = pointer_of(records, field.ADDRESS, table, TILES.dtypes[KIND], LAYOUT) + columns

    first = first_bag(bags, feature) + tile * BAGS
    end = tl.minimum(first + BAGS, first_bag(bags, feature + 1))
    bag = first + tl.arange(0, BAGS)
    start, length, is_sound = span(bags, bag, bag + 1, bag < end)

    # A thread for each id finds the bad ones, and brings all into the cache for the loop below.
    all_start, all_length, _ = span(bags, first, end, first < end)
    for done in range(0, all_length, SCANNED):
        scanned = done + tl.arange(0, SCANNED)
        listed = tl.load(bags.ids + all_start + scanned, scanned < all_length, 0)
        _note_bad_ids(faults, feature, table, listed, vet(listed, rows, scanned < all_length, LAYOUT)[2], LAYOUT)

    total = tl.zeros([BAGS, PIECES, PIECE], tl.float32)
    for done in range(0, tl.max(length), UNROLL):
        terms = ()  # all are asked for before the first is added
        for ahead in tl.static_range(UNROLL):
            in_bag = done + ahead < length
            row, exists, _is_bad = vet(tl.load(bags.ids + (start + done) + ahead, in_bag), rows, in_bag, LAYOUT)
            wanted = exists[:, None, None] & (columns < width)
            term = tl.load(values + row_start(row, width)[:, None, None], wanted, 0.0)
            weight = 1.0
            if bags.weights is not None:
                weight = tl.load(bags.weights + (start + done) + ahead, exists, 0.0).to(tl.float32)[:, None, None]
            terms += ((term, weight),)
        for ahead in tl.static_range(UNROLL):
            total += terms[ahead][0].to(tl.float32) * terms[ahead][1]

    total *= share_of(records, feature, length, LAYOUT)[:, None, None]
    places = aligned(place_of(bags, records, feature, bag, bag < end, LAYOUT), LAYOUT)
    tl.store(out + places[:, None, None] + columns, total, (bag < end)[:, None, None] & (columns < width))
    tl.store(faults[0] + LAYOUT.features + tl.zeros_like(bag), bag + 1, ~is_sound)


@bags_kernel
def pool_kernel(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    uneven: Uneven | None,
    records: Records,
    jobs: tl.tensor,
    faults: tl.tuple,
    out: tl.tensor,
    TILES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, uneven)
    # Programs of one feature run together, so that its popular rows stay in cache.
    blocks = tl.cdiv(batch_size, TILES.block)
    job = jobs + 2 * (tl.program_id(0) // blocks)
    feature, tile = tl.load(job).to(tl.int32), tl.load(job + 1).to(tl.int32) * blocks + tl.program_id(0) % blocks
    kind = of_table(records, field.KIND, of_feature(records, field.TABLE, feature, LAYOUT), LAYOUT)
    for number in tl.static_range(len(TILES.bags)):
        if len(TILES.bags) == 1 or kind == number:
            _pool(bags, records, faults, out, feature, tile, TILES, number, LAYOUT)


@bags_kernel
def gather_kernel(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    uneven: Uneven | None,
    records: Records,
    faults: tl.tuple,
    out: tl.tensor,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, uneven)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    entries = locate(bags, records, positions, LAYOUT)
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        values, _ = load_rows(records, entries, columns, DTYPES, LAYOUT)
        if weights is not None:
            values *= tl.load(weights + positions, entries.exists, 0.0).to(tl.float32)[:, None]
        present = (positions < id_count)[:, None] & (columns < WIDTH)[None, :]
        tl.store(at_places(out, entries.place, columns, LAYOUT), values, present)

    bad_bag = find_bad_bag(bags, LAYOUT)
    tl.store(faults[0] + LAYOUT.features, bad_bag, bad_bag != 0)
    _, _, is_bad = vet(entries.given, of_table(records, field.ROWS, entries.table, LAYOUT), entries.exists, LAYOUT)
    _note_bad_ids(faults, entries.feature, entries.table, entries.given, is_bad, LAYOUT)


def prepare_lookup(snapshot: Snapshot) -> Lookup:
    def build() -> Lookup:
        gpu = current_gpu()
        description = describe(snapshot.schema, snapshot.memory, [None] * len(snapshot.schema.names), LOOKUP_VECTOR)
        own_tiles = tiles.lookup_tiles(description.kinds, description.layout.alignment, gpu)
        table_kinds = [description.kinds.index(kind) for kind in kinds_of(snapshot.schema, snapshot.memory)]
        jobs = [
            (feature, number)
            for feature, table in enumerate(snapshot.schema.features)
            for number in range(own_tiles.block // own_tiles.bags[table_kinds[table]])
        ]
        return Lookup(description, own_tiles, upload(jobs, snapshot.device), snapshot.faults.buffers(snapshot.device))

    return snapshot.uploads.get("lookup", snapshot.device, build)


def forward(snapshot: Snapshot, tables: Sequence[Tensor], batch: Batch, out: Tensor) -> None:
    _launch(snapshot, placed(snapshot, batch), out)


@with_plans
def _launch(snapshot: Snapshot, batch: Placed, out: Tensor) -> None:
    description, own_tiles, jobs, faults = opaque(prepare_lookup, snapshot)
    records, layout, gpu = description.records(), description.layout, current_gpu()
    bags = bags_of(batch, layout.features, out)
    if layout.is_pooled:
        programs = len(jobs) * ceil_div(bags.batch_size, own_tiles.block)
        launch(pool_kernel, programs, *bags, records, jobs, faults, out, own_tiles, layout, num_warps=own_tiles.warps)
    else:
        width = out.shape[1]
        ids, columns = tiles.id_tile(width, gpu)
        programs = max(ceil_div(bags.id_count, ids), 1)  # the offsets are checked even if there are no ids
        launch(gather_kernel, programs, *bags, records, faults, out, ids, columns, width, description.dtypes, layout)
