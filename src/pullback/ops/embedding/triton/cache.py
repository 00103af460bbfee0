"""The cache of host tables' rows: fully associative, write-back, and close to LRU. `../cache.py` says when it is used.

Each row of a host table has a word on the GPU: its slot, or a negative number. A fetch never makes the host wait:

    1. probe    stamp the slots of the batch's rows, and list each missing row once
    2. sort     the missing rows, for sorted addresses cross PCIe 2 to 3 times as fast as random ones
    3. rank     a window of the slots by age, and sort it. The window goes round all slots, as in CLOCK.
    4. choose   as many of the oldest slots as rows are missing, and sort them by their rows' addresses too
    5. swap     the n-th missing row for the n-th chosen slot's, which is written back if dirty
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.cache import pitches, row_bytes_of
from pullback.ops.embedding.call import Batch, Schema, Update
from pullback.ops.embedding.linearised import index_dtype
from pullback.ops.embedding.tables import CheckedTables
from pullback.ops.embedding.triton import heuristics
from pullback.ops.embedding.triton.bags import Bags, PlannedBatch, VariableBatch, bags_of, find_bags, planned_batch
from pullback.ops.embedding.triton.bwd_sort import sorted_with_order
from pullback.ops.embedding.triton.slots import END_KEY, FIRST_KEY, HOME, PER_ARRAY, SIZE, SlotMap, of_cached
from pullback.runtime import selftest
from pullback.runtime.device import current_gpu, launching_on
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty, opaque
from pullback.runtime.sizes import ceil_div, next_power_of_two
from pullback.runtime.uploads import Uploads, upload

# The counters. The first four are `CacheStats`.
IDS, HITS, FETCHED, WRITTEN_BACK, FILLED, WINDOW_START = map(tl.constexpr, range(6))
TICKS = tl.constexpr(2**30)  # the clock counts fetches, and wraps
# A slot's rank is a byte, so that one pass of a radix sort orders them.
EMPTY, IN_USE = tl.constexpr(0), tl.constexpr(255)
NOT_CHOSEN = tl.constexpr(2**15 - 1)  # the others get their rows' rough places, which two passes order
UNIT = torch.int16  # rows are copied as such, whatever their dtypes

_buffers_of = operator.attrgetter("buffers")


class Buffers(NamedTuple):
    map: SlotMap
    tables_of_features: Tensor
    keys: Tensor  # of each slot's row, or -1
    stamps: Tensor  # when each slot was last asked for
    pools: tuple[Tensor, ...]  # [slot, pitch], for the weights and for each state
    counters: Tensor


class Traits(NamedTuple):
    table_slots: int
    features: int
    pitches: tuple[int, ...]  # in units, as are the alignments
    alignments: tuple[int, ...]
    rows: int  # of a tile
    columns: tuple[int, ...]
    is_pooled: bool = False  # an id's feature matters, but not its bag


@triton.jit
def _count(buffers: Buffers, COUNTER: tl.constexpr, flags: tl.tensor) -> None:
    total = tl.sum(flags.to(tl.int32))
    tl.atomic_add(buffers.counters + COUNTER, total.to(tl.int64), total > 0, sem="relaxed")


@triton.jit(do_not_specialize=["id_count", "batch_size", "now"], do_not_specialize_on_alignment=["ids", "offsets"])
def pullback_emb_cache_probe(
    ids: tl.tensor,
    offsets: tl.tensor,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    vbe: VariableBatch | None,
    buffers: Buffers,
    now: tl.tensor,
    missing: tl.tensor,
    BLOCK: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    feature, _, _, present = find_bags(Bags(ids, offsets, None, id_count, batch_size, 0, vbe, None), positions, TRAITS)
    table = tl.load(buffers.tables_of_features + feature)
    first, row = of_cached(buffers.map, FIRST_KEY, table, TRAITS), tl.load(ids + positions, present, 0).to(tl.int64)
    exists = present & (row >= 0) & (row < of_cached(buffers.map, END_KEY, table, TRAITS) - first)
    key = first + row

    slot = tl.load(buffers.map.slots + key, exists, -1)
    tl.store(buffers.stamps + slot, now, slot >= 0)
    # Of the ids of a missing row, the first to leave this fetch's mark lists it. Each fetch's is lower, because
    # Triton 3.6 cannot compile an atomic exchange for AMD.
    mark = -2 - now
    marks = exists & (slot < 0) & (slot > mark)
    is_first = marks & (tl.atomic_min(buffers.map.slots + key, mark, marks, sem="relaxed") > mark)
    no_row = of_cached(buffers.map, END_KEY, TRAITS.table_slots - 1, TRAITS)
    tl.store(missing + positions, tl.where(is_first, key, no_row), positions < id_count)
    _count(buffers, IDS, exists)
    _count(buffers, HITS, slot >= 0)


@triton.jit(do_not_specialize=["count", "window", "hand", "now", "kept"])
def pullback_emb_cache_rank(
    buffers: Buffers,
    count: tl.tensor,
    window: tl.tensor,
    hand: tl.tensor,
    now: tl.tensor,
    kept: tl.tensor,
    ranks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Until every slot has been used, the window starts at the first that has not.
    filled = tl.load(buffers.counters + FILLED)
    start = tl.where(filled < count, filled, hand).to(tl.int32)
    tl.store(buffers.counters + WINDOW_START, start, tl.program_id(0) == 0)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slots, present = (start + places) % count, places < window
    age = (now - tl.load(buffers.stamps + slots, present)) & (TICKS - 1)
    rank = tl.where(age <= kept, IN_USE, tl.maximum(-age + IN_USE, EMPTY + 1))
    tl.store(ranks + places, tl.where(tl.load(buffers.keys + slots, present) < 0, EMPTY, rank), present)


@triton.jit(do_not_specialize=["count", "most"])
def pullback_emb_cache_choose(
    buffers: Buffers,
    count: tl.tensor,
    most: tl.tensor,
    missing: tl.tensor,
    ranks: tl.tensor,
    places: tl.tensor,
    homes: tl.tensor,
    BLOCK: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present, no_row = numbers < most, of_cached(buffers.map, END_KEY, TRAITS.table_slots - 1, TRAITS)
    chosen = (tl.load(missing + numbers, present) < no_row) & (tl.load(ranks + numbers, present, IN_USE) != IN_USE)
    keys = tl.load(buffers.keys + _slots_at(buffers, count, places, numbers, chosen), chosen, 0)
    tl.store(homes + numbers, tl.where(chosen, keys // (no_row // NOT_CHOSEN + 1), NOT_CHOSEN), present)


@triton.jit
def _slots_at(buffers: Buffers, count: tl.tensor, places: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Those of the window that are so many from its oldest."""
    return ((tl.load(buffers.counters + WINDOW_START) + tl.load(places + numbers, mask, 0)) % count).to(tl.int32)


@triton.jit
def _copy_rows(
    buffers: Buffers, keys: tl.tensor, slots: tl.tensor, wanted: tl.tensor, TO_HOST: tl.constexpr, TRAITS: tl.constexpr
) -> None:
    table, stride = tl.zeros_like(slots), tl.full([], TRAITS.table_slots // 2, tl.int32)
    if TRAITS.table_slots > 1:  # Triton 3.6 crashes on a while loop that is known never to run
        while stride > 0:
            table += tl.where(of_cached(buffers.map, END_KEY, table + stride - 1, TRAITS) <= keys, stride, 0)
            stride >>= 1
    rows = keys - of_cached(buffers.map, FIRST_KEY, table, TRAITS)
    for array in tl.static_range(len(TRAITS.pitches)):
        _copy_array(buffers, table, rows, slots, wanted, array, TO_HOST, TRAITS)


@triton.jit
def _copy_array(
    buffers: Buffers,
    table: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    wanted: tl.tensor,
    ARRAY: tl.constexpr,
    TO_HOST: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    PITCH: tl.constexpr = TRAITS.pitches[ARRAY]
    ALIGNMENT: tl.constexpr = TRAITS.alignments[ARRAY]
    COLUMNS: tl.constexpr = TRAITS.columns[ARRAY]
    size = of_cached(buffers.map, SIZE + ARRAY * PER_ARRAY, table, TRAITS).to(tl.int32)
    size = tl.multiple_of(size & -ALIGNMENT, ALIGNMENT)
    home = of_cached(buffers.map, HOME + ARRAY * PER_ARRAY, table, TRAITS) + rows * size * 2
    home = tl.multiple_of(home.to(tl.pointer_type(tl.int16)), ALIGNMENT * 2)[:, None]
    cached = (buffers.pools[ARRAY] + slots.to(tl.int64) * PITCH)[:, None]
    for column in range(0, PITCH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)[None, :]
        present = wanted[:, None] & (columns < size[:, None])
        if TO_HOST:
            tl.store(home + columns, tl.load(cached + columns, present), present)
        else:
            tl.store(cached + columns, tl.load(home + columns, present), present)


@triton.jit
def _evict(buffers: Buffers, slots: tl.tensor, wanted: tl.tensor, TRAITS: tl.constexpr) -> None:
    """The caller then gives the slots new keys."""
    keys = tl.load(buffers.keys + slots, wanted, -1)
    is_dirty = tl.load(buffers.map.dirty + slots, keys >= 0, 0) != 0
    _copy_rows(buffers, keys, slots, is_dirty, True, TRAITS)
    _count(buffers, WRITTEN_BACK, is_dirty)
    tl.debug_barrier()  # other threads than those that read a slot may overwrite it
    tl.store(buffers.map.slots + keys, -1, keys >= 0)
    tl.store(buffers.map.dirty + slots, 0, is_dirty)


@triton.jit(do_not_specialize=["count", "most", "now"])
def pullback_emb_cache_swap(
    buffers: Buffers,
    count: tl.tensor,
    most: tl.tensor,
    now: tl.tensor,
    missing: tl.tensor,
    places: tl.tensor,
    homes: tl.tensor,
    order: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TRAITS.rows
    first = tl.program_id(0) * ROWS
    if tl.load(homes + first) != NOT_CHOSEN:
        numbers = first + tl.arange(0, ROWS)
        wanted = tl.load(homes + numbers, numbers < most, NOT_CHOSEN) != NOT_CHOSEN
        keys = tl.load(missing + numbers, wanted, 0)
        slots = _slots_at(buffers, count, places, tl.load(order + numbers, wanted, 0), wanted)
        _evict(buffers, slots, wanted, TRAITS)
        _copy_rows(buffers, keys, slots, wanted, False, TRAITS)
        tl.store(buffers.map.slots + keys, slots, wanted)
        tl.store(buffers.keys + slots, keys, wanted)
        tl.store(buffers.stamps + slots, now, wanted)
        _count(buffers, FETCHED, wanted)
        _count(buffers, FILLED, wanted)


@triton.jit(do_not_specialize=["count"])
def pullback_emb_cache_flush(buffers: Buffers, count: tl.tensor, TRAITS: tl.constexpr) -> None:
    ROWS: tl.constexpr = TRAITS.rows
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _evict(buffers, slots, slots < count, TRAITS)
    tl.store(buffers.keys + slots, -1, slots < count)
    tl.store(buffers.counters + FILLED, 0, tl.program_id(0) == 0)


class Slots:
    """`arrays` has each host table's weights and states, and nothing for the other tables."""

    def __init__(self, schema: Schema, device: torch.device, arrays: list[list[Tensor]], count: int) -> None:
        selftest.require("row-cache", device)
        sizes = [size // UNIT.itemsize for size in pitches(map(row_bytes_of, arrays))]
        pools = tuple(torch.empty((count, size), dtype=UNIT, device=device) for size in sizes)
        tables = arrays + [[]] * (next_power_of_two(len(arrays)) - len(arrays))
        first_keys = list(itertools.accumulate((len(own[0]) if own else 0 for own in tables), initial=0))
        fields, alignments = [first_keys[:-1], first_keys[1:]], []
        for number, pool in enumerate(pools):
            homes, widths, *rest = zip(*(_fields(own[number:], pool) for own in tables), strict=True)
            fields += map(list, (homes, widths, *rest))
            alignments.append(math.gcd(8, pool.shape[1], *widths, *(home // UNIT.itemsize for home in homes)))
        slot_map = SlotMap(
            upload(fields, device),
            torch.full((first_keys[-1],), -1, dtype=torch.int32, device=device),
            torch.zeros(count, dtype=torch.int8, device=device),
        )
        self.buffers = Buffers(
            slot_map,
            upload(schema.features, device),
            torch.full((count,), -1, dtype=index_dtype(first_keys[-1]), device=device),
            torch.zeros(count, dtype=torch.int32, device=device),
            pools,
            torch.zeros(WINDOW_START.value + 1, dtype=torch.int64, device=device),
        )
        with launching_on(device):
            rows, columns = heuristics.copy_tile(sizes, current_gpu())
        self.traits = Traits(len(tables), len(schema.features), tuple(sizes), tuple(alignments), rows, columns)
        self.count, self._key, self._now, self._hand = count, repr(self.traits), 0, 0

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return (self._key, self.count, self.buffers.keys.dtype), ()

    def fetch(self, batch: PlannedBatch, kept: int) -> None:
        """The rows of the last `kept` fetches stay."""
        if ids := batch.ids.numel():
            window = min(heuristics.SLOTS_RANKED_PER_ID * ids, self.count)
            self._now, self._hand = (self._now + 1) % TICKS.value, (self._hand + window) % self.count
            _fetch(self, batch._replace(weights=None), window, min(ids, window), self._hand, self._now, kept)

    def write_back(self) -> None:
        rows = self.traits.rows
        with launching_on(self.buffers.keys.device):
            launch(pullback_emb_cache_flush, ceil_div(self.count, rows), self.buffers, self.count, self.traits)

    def counts(self) -> Sequence[int]:
        counters = self.buffers.counters[: FILLED.value]
        return [0] * len(counters) if counters.is_meta else counters.tolist()


def _fields(arrays: Sequence[Tensor], pool: Tensor) -> tuple[int, int, int, int]:
    """HOME, SIZE, SHIFT and PITCH of the first of `arrays`, if any."""
    if not arrays:
        return 0, 0, 0, 0
    home, itemsize, pitch = arrays[0].data_ptr(), arrays[0].itemsize, pool.shape[1] * UNIT.itemsize
    return home, row_bytes_of(arrays)[0] // UNIT.itemsize, (pool.data_ptr() - home) // itemsize, pitch // itemsize


@with_plans
def _fetch(slots: Slots, batch: PlannedBatch, window: int, most: int, hand: int, now: int, kept: int) -> None:
    buffers, traits, block = opaque(_buffers_of, slots), slots.traits, heuristics.IDS_TO_LOCATE
    bags = bags_of(batch, traits.features, batch.ids)
    missing, ranks = empty(bags.ids, (bags.id_count,), buffers.keys.dtype), empty(bags.ids, (window,), torch.uint8)
    given = bags.ids, bags.offsets, bags.id_count, bags.batch_size, bags.vbe
    launch(pullback_emb_cache_probe, ceil_div(bags.id_count, block), *given, buffers, now, missing, block, traits)
    launch(
        pullback_emb_cache_rank, ceil_div(window, block), buffers, slots.count, window, hand, now, kept, ranks, block
    )
    missing, (ranks, places) = sorted_with_order(missing)[0], sorted_with_order(ranks)
    given = buffers, slots.count, most, missing, ranks, places, (homes := empty(missing, (most,), torch.int16))
    launch(pullback_emb_cache_choose, ceil_div(most, block), *given, block, traits)
    arguments = missing, places, *sorted_with_order(homes)
    launch(pullback_emb_cache_swap, ceil_div(most, traits.rows), buffers, slots.count, most, now, *arguments, traits)


def slot_map_of(checked: CheckedTables) -> SlotMap | None:
    return None if checked.cache is None else checked.cache.slots.buffers.map


def reserve(checked: CheckedTables, tables: Sequence[Tensor], ids: int = 0, update: Update | None = None) -> None:
    """Call this before a kernel uses rows."""
    if checked.cache is not None:
        states = (None, "") if update is None else (update.states, update.states_key)
        new_slots = functools.partial(Slots, checked.schema, checked.device)
        if checked.cache.reserve(new_slots, checked.memory, tables, ids, *states):
            checked.uploads = Uploads()  # they point into the old slots


def fetch(checked: CheckedTables, tables: Sequence[Tensor], batch: PlannedBatch) -> None:
    cache = checked.cache
    assert cache is not None
    reserve(checked, tables, batch.ids.numel())
    if (kept := cache.batches_to_keep(batch.ids, is_prefetch=False)) is not None:
        cache.slots.fetch(batch, kept)


def prefetch(checked: CheckedTables, tables: Sequence[Tensor], batch: Batch) -> None:
    cache = checked.cache
    assert cache is not None
    reserve(checked, tables, 2 * batch.ids.numel())  # the batch before it is still to be updated
    planned = planned_batch(checked, batch)
    with cache.side_turn((planned, cache.slots.buffers)):
        cache.slots.fetch(planned, cache.batches_to_keep(batch.ids, is_prefetch=True))
