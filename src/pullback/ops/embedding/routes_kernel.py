"""`routes.py` in Triton. A program takes a run of ids, finds their bags, and counts them into their slots."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import routes
from pullback.ops.embedding.bags import Bags, bags_kernel, find_bad_bag, find_bags
from pullback.ops.embedding.routes import Assignment
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

ROWS, SHARD_ROWS, FIRST_SLOT, IS_MEAN = map(
    tl.constexpr, (routes.ROWS, routes.SHARD_ROWS, routes.FIRST_SLOT, routes.IS_MEAN)
)
IDS = tl.constexpr(512)


class Layout(NamedTuple):
    features: int
    slots: int
    is_pooled: bool  # whether an id's own bag matters, or only its feature


@bags_kernel
def assign_kernel(
    ids: tl.tensor,
    offsets: tl.tensor,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    fields: tl.tensor,
    slots: tl.tensor | None,
    rows: tl.tensor | None,
    shares: tl.tensor | None,
    lengths: tl.tensor,
    faults: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, None, id_count, batch_size, 0, None)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    feature, bag, length, present = find_bags(bags, positions, LAYOUT)
    given, own = tl.load(ids + positions, present, 0).to(tl.int64), fields + feature
    is_bad = present & ((given < 0) | (given >= tl.load(own + ROWS * LAYOUT.features)))
    tl.atomic_add(faults + feature, 1, is_bad, sem="relaxed")
    tl.store(faults + LAYOUT.features, 1, find_bad_bag(bags, LAYOUT) != 0)
    if slots is not None:
        is_good, exists = present & ~is_bad, positions < id_count
        given, shard_rows = tl.where(is_good, given, 0), tl.load(own + SHARD_ROWS * LAYOUT.features)
        slot = tl.load(own + FIRST_SLOT * LAYOUT.features) + given // shard_rows
        tl.store(slots + positions, tl.where(is_good, slot, LAYOUT.slots), exists)
        tl.store(rows + positions, given % shard_rows, exists)
        tl.atomic_add(lengths + (slot - feature) * batch_size + bag, 1, is_good, sem="relaxed")
        if shares is not None:
            count = tl.where(is_good & (tl.load(own + IS_MEAN * LAYOUT.features) != 0), length, 1).to(tl.float32)
            tl.store(shares + positions, tl.div_rn(tl.full([IDS], 1.0, tl.float32), count), exists)


def assign(
    ids: Tensor, offsets: Tensor, fields: Tensor, assignment: Assignment | None, lengths: Tensor, faults: Tensor
) -> None:
    layout, programs = (
        Layout(fields.shape[1], lengths.shape[0], assignment is not None),
        ceil_div(ids.numel(), IDS.value),
    )
    results = (*(assignment or [None] * 3), lengths, faults)
    launch(assign_kernel, max(programs, 1), ids, offsets, ids.numel(), lengths.shape[1], fields, *results, layout)
