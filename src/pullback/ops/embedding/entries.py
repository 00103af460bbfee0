"""The backward's first launch: a term for each id of a batch; see `terms.py`.

Each program also adds one term for itself. That is a veto if it found bad offsets, or an id that will raise an error.
"""

import torch
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import records as field
from pullback.ops.embedding import terms
from pullback.ops.embedding.bags import Bags, Placed, Uneven, bags_kernel, bags_of, find_bad_bag, locate, readable, vet
from pullback.ops.embedding.records import Description, Records, key_of_no_row, of_table
from pullback.ops.embedding.terms import Terms, extent_of, flat, index_dtype
from pullback.ops.embedding.triton.heuristics import IDS_TO_LOCATE
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

VETO = tl.constexpr(terms.VETO)
IDS = tl.constexpr(IDS_TO_LOCATE)


@bags_kernel
def entries_kernel(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    uneven: Uneven | None,
    records: Records,
    results: tl.tuple,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, uneven)
    keys, sources, scales = results
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    present = positions < id_count
    entries = locate(bags, records, positions, LAYOUT)

    no_row, first_key = key_of_no_row(records, LAYOUT), of_table(records, field.FIRST_KEY, entries.table, LAYOUT)
    tl.store(keys + positions, tl.where(entries.exists & (first_key >= 0), first_key + entries.row, no_row), present)
    tl.store(sources + positions, entries.place // LAYOUT.alignment, present)
    if scales is not None:
        scale = entries.share
        if weights is not None:
            scale *= tl.load(weights + positions, present).to(tl.float32)
        tl.store(scales + positions, scale, present)

    objects = find_bad_bag(bags, LAYOUT) != 0
    if LAYOUT.reports_bad_ids and not LAYOUT.reads_first_row:
        is_bad = vet(entries.given, of_table(records, field.ROWS, entries.table, LAYOUT), present, LAYOUT)[2]
        objects |= tl.max((is_bad & (entries.given != 0)).to(tl.int32)) != 0  # a shard may have no row 0
    tl.store(keys + id_count + tl.program_id(0), tl.where(objects, VETO, no_row))


@with_plans
def list_terms(description: Description, batch: Placed, gradient: Tensor) -> Terms:
    layout = description.layout
    gradient = readable(gradient, layout.alignment)
    bags, programs = bags_of(batch, layout.features, gradient), ceil_div(batch.ids.numel(), IDS_TO_LOCATE)
    shape, is_scaled = (bags.id_count + programs,), layout.has_means or bags.weights is not None
    keys = empty(gradient, shape, description.key_dtype)
    sources = empty(gradient, shape, index_dtype(extent_of(gradient) // layout.alignment))
    scales = empty(gradient, shape, torch.float32) if is_scaled else None
    launch(entries_kernel, programs, *bags, description.records(), (keys, sources, scales), layout)
    return Terms(keys, sources, scales, flat(gradient), layout.alignment)
