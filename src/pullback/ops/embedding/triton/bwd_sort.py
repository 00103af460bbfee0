"""The backward's first steps: linearise a batch's ids (see `../linearised.py`), and sort them by key.

Each program appends one key of its own: SKIP_UPDATE if it found bad offsets or an id that will raise an error, and
otherwise the key that is ignored.
"""

import torch
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.linearised import LinearisedGradient, extent_of, flat, index_dtype
from pullback.ops.embedding.triton import metadata as field
from pullback.ops.embedding.triton.bags import (
    Bags,
    PlannedBatch,
    VariableBatch,
    bags_kernel,
    check_bounds,
    find_bad_bag,
    locate,
    pooled_bags_of,
    readable,
    without_padding,
)
from pullback.ops.embedding.triton.heuristics import IDS_TO_LOCATE
from pullback.ops.embedding.triton.metadata import Metadata, TableInfo, key_of_no_row, of_table
from pullback.ops.embedding.triton.segments import SKIP_UPDATE, SortedIndices
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

IDS = tl.constexpr(IDS_TO_LOCATE)


@bags_kernel
def pullback_emb_bwd_linearise(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    vbe: VariableBatch | None,
    paddings: tl.tensor | None,
    metadata: Metadata,
    results: tl.tuple,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, vbe, paddings)
    keys, sources, scales = results
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    present = positions < id_count
    located = locate(bags, metadata, positions, TRAITS)

    no_row, first_key = key_of_no_row(metadata, TRAITS), of_table(metadata, field.FIRST_KEY, located.table, TRAITS)
    is_trained = without_padding(metadata, located.table, located.row, located.exists & (first_key >= 0), TRAITS)
    tl.store(keys + positions, tl.where(is_trained, first_key + located.row, no_row), present)
    tl.store(sources + positions, located.out_offset // TRAITS.alignment, present)
    if scales is not None:
        scale = located.mean_scale
        if weights is not None:
            scale *= tl.load(weights + positions, present).to(tl.float32)
        tl.store(scales + positions, scale, present)

    skips = find_bad_bag(bags, TRAITS) != 0
    if TRAITS.reports_bad_ids and not TRAITS.reads_first_row:
        is_bad = check_bounds(located.given, of_table(metadata, field.ROWS, located.table, TRAITS), present, TRAITS)[2]
        skips |= tl.max((is_bad & (located.given != 0)).to(tl.int32)) != 0  # a shard may have no row 0
    tl.store(keys + id_count + tl.program_id(0), tl.where(skips, SKIP_UPDATE, no_row))


@with_plans
def linearise(info: TableInfo, batch: PlannedBatch, gradient: Tensor) -> LinearisedGradient:
    traits = info.traits
    gradient = readable(gradient, traits.alignment)
    metadata, programs = info.metadata(), ceil_div(batch.ids.numel(), IDS_TO_LOCATE)
    bags = pooled_bags_of(batch, metadata, traits, gradient)
    shape, is_scaled = (bags.id_count + programs,), traits.has_means or bags.weights is not None
    keys = empty(gradient, shape, info.key_dtype)
    sources = empty(gradient, shape, index_dtype(extent_of(gradient) // traits.alignment))
    scales = empty(gradient, shape, torch.float32) if is_scaled else None
    launch(pullback_emb_bwd_linearise, programs, *bags, metadata, (keys, sources, scales), traits)
    return LinearisedGradient(keys, sources, scales, flat(gradient), traits.alignment)


def sorted_with_order(unsorted: Tensor) -> tuple[Tensor, Tensor]:
    results = empty(unsorted, unsorted.shape), empty(unsorted, unsorted.shape, torch.int64)
    torch.sort(unsorted, stable=True, out=results)
    return results


def sort_by_key(linearised: LinearisedGradient) -> SortedIndices:
    keys, order = sorted_with_order(linearised.keys)
    return SortedIndices(keys, order, linearised.sources, linearised.scales, linearised.gradient)
