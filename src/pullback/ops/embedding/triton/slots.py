"""Where a host table's row is now: in a slot of the cache, or at home. `cache.py` moves rows between the two."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# A table's fields. Keys number the rows of host tables alone, so a table on the device has none.
FIRST_KEY, END_KEY = map(tl.constexpr, range(2))
# Then these, for its weights and for each of its states. HOME is their address, and SIZE a row's length in 16-bit
# words. In their own elements, SHIFT leads from HOME to the first slot, and PITCH from one slot to the next.
HOME, SIZE, SHIFT, PITCH = map(tl.constexpr, range(2, 6))
PER_ARRAY = tl.constexpr(4)


class SlotMap(NamedTuple):
    tables: Tensor  # [field, table]
    slots: Tensor  # for each key; negative if the row is at home
    dirty: Tensor  # for each slot


@triton.jit
def of_cached(slot_map: SlotMap, FIELD: tl.constexpr, table: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    return tl.load(slot_map.tables + FIELD * TRAITS.table_slots + table)


@triton.jit
def slots_of(
    slot_map: SlotMap, table: tl.tensor, rows: tl.tensor, wanted: tl.tensor, TRAITS: tl.constexpr
) -> tl.tensor:
    first = of_cached(slot_map, FIRST_KEY, table, TRAITS)
    is_host = first < of_cached(slot_map, END_KEY, table, TRAITS)
    return tl.load(slot_map.slots + first + rows.to(tl.int64), wanted & is_host, -1)


@triton.jit
def redirected(
    slot_map: SlotMap, table: tl.tensor, slots: tl.tensor, starts: tl.tensor, ARRAY: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tensor:
    """Where rows start, in elements from their array's address, given where they would at home."""
    shift = of_cached(slot_map, SHIFT + ARRAY * PER_ARRAY, table, TRAITS)
    pitch = of_cached(slot_map, PITCH + ARRAY * PER_ARRAY, table, TRAITS).to(tl.int32)
    return tl.where(slots >= 0, shift + slots.to(tl.int64) * pitch, starts)
