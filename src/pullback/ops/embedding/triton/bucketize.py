"""Assign ids to shards, as FBGEMM's `block_bucketize_sparse_features` does; see `distributed/_routes.py`.

A program takes a block of ids, finds their bags, and counts them into their slots.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import call
from pullback.ops.embedding.call import Assignment
from pullback.ops.embedding.triton.bags import Bags, bags_kernel, find_bad_bag, find_bags
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

ROWS, SHARD_ROWS, FIRST_SLOT, IS_MEAN = map(tl.constexpr, (call.ROWS, call.SHARD_ROWS, call.FIRST_SLOT, call.IS_MEAN))
IDS = tl.constexpr(512)


class Traits(NamedTuple):
    features: int
    slots: int
    is_pooled: bool  # whether an id's own bag matters, or only its feature


@bags_kernel
def pullback_emb_bucketize(
    ids: tl.tensor,
    offsets: tl.tensor,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    fields: tl.tensor,
    slots: tl.tensor | None,
    rows: tl.tensor | None,
    mean_scales: tl.tensor | None,
    lengths: tl.tensor,
    bounds_errors: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, None, id_count, batch_size, 0, None, None)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    feature, bag, length, present = find_bags(bags, positions, TRAITS)
    given, own = tl.load(ids + positions, present, 0).to(tl.int64), fields + feature
    is_bad = present & ((given < 0) | (given >= tl.load(own + ROWS * TRAITS.features)))
    tl.atomic_add(bounds_errors + feature, 1, is_bad, sem="relaxed")
    tl.store(bounds_errors + TRAITS.features, 1, find_bad_bag(bags, TRAITS) != 0)
    if slots is not None:
        is_good, exists = present & ~is_bad, positions < id_count
        given, shard_rows = tl.where(is_good, given, 0), tl.load(own + SHARD_ROWS * TRAITS.features)
        slot = tl.load(own + FIRST_SLOT * TRAITS.features) + given // shard_rows
        tl.store(slots + positions, tl.where(is_good, slot, TRAITS.slots), exists)
        tl.store(rows + positions, given % shard_rows, exists)
        tl.atomic_add(lengths + (slot - feature) * batch_size + bag, 1, is_good, sem="relaxed")
        if mean_scales is not None:
            count = tl.where(is_good & (tl.load(own + IS_MEAN * TRAITS.features) != 0), length, 1).to(tl.float32)
            tl.store(mean_scales + positions, tl.div_rn(tl.full([IDS], 1.0, tl.float32), count), exists)


def bucketize(
    ids: Tensor, offsets: Tensor, fields: Tensor, assignment: Assignment | None, lengths: Tensor, bounds_errors: Tensor
) -> None:
    traits, count = Traits(fields.shape[1], lengths.shape[0], assignment is not None), ids.numel()
    programs, results = max(ceil_div(count, IDS.value), 1), (*(assignment or [None] * 3), lengths, bounds_errors)
    launch(pullback_emb_bucketize, programs, ids, offsets, count, lengths.shape[1], fields, *results, traits)
