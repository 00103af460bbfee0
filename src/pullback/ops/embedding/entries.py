"""The backward's first half: an entry for each id of a batch, sorted so that those of one row are neighbours.

An entry is its row's key, the place of its gradient, and the factor for that gradient. An id that updates no row gets
the key that no row has, and sorts last. The sort is stable, so a row's gradients are always added in the same order.

Each program also adds one entry for itself. If it found bad offsets, that has the key VETO, which sorts first and
stops the update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pullback.ops.embedding import records as field
from pullback.ops.embedding.bags import Bags, Uneven, bags_kernel, bags_of, find_bad_bag, locate, readable
from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import MAX_IDS, Pullback
from pullback.ops.embedding.records import Description, Records, key_of_no_row, of_table
from pullback.ops.embedding.tiles import IDS_TO_LOCATE
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div

VETO = tl.constexpr(-1)
IDS = tl.constexpr(IDS_TO_LOCATE)


class Sorted(NamedTuple):
    keys: Tensor
    order: Tensor  # where each key was before the sort, which is where its source and its scale still are
    sources: Tensor  # in the gradient, in units of the alignment
    scales: Tensor | None
    gradient: Tensor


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
    first_entry: tl.tensor,
    first_source: tl.tensor,
    veto: tl.tensor | None,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, uneven)
    keys, sources, scales = results
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    present, own = positions < id_count, first_entry + positions
    entries = locate(bags, records, positions, LAYOUT)

    no_row = key_of_no_row(records, LAYOUT)
    key = of_table(records, field.FIRST_KEY, entries.table, LAYOUT) + entries.row
    is_trained = entries.exists & (key < of_table(records, field.END_KEY, entries.table, LAYOUT))
    tl.store(keys + own, tl.where(is_trained, key, no_row), present)
    tl.store(sources + own, (first_source + entries.place) // LAYOUT.alignment, present)
    if scales is not None:
        scale = entries.share
        if weights is not None:
            scale *= tl.load(weights + positions, present).to(tl.float32)
        tl.store(scales + own, scale, present)

    objects = find_bad_bag(bags, LAYOUT) != 0
    if veto is not None:
        objects |= tl.load(veto) != 0
    tl.store(keys + first_entry + id_count + tl.program_id(0), tl.where(objects, VETO, no_row))


def _index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def sort_entries(bank: Bank, description: Description, pullbacks: Sequence[Pullback], veto: Tensor | None) -> Sorted:
    layout = description.layout
    if len(pullbacks) == 1:
        gradient = readable(pullbacks[0].gradient, layout.alignment)
        parts, extent = [gradient], len(gradient) * gradient.stride(0) + gradient.shape[-1]
    else:
        parts = [pullback.gradient.contiguous() for pullback in pullbacks]
        gradient = torch.cat([part.flatten() for part in parts])
        extent = len(gradient)
    id_counts = [len(pullback.batch.ids) for pullback in pullbacks]
    if sum(id_counts) > MAX_IDS:
        raise ValueError(f"one update takes at most {MAX_IDS} ids, but its lookups had {sum(id_counts)}")
    count = sum(id_count + ceil_div(id_count, IDS_TO_LOCATE) for id_count in id_counts)

    is_scaled = layout.has_means or any(pullback.batch.weights is not None for pullback in pullbacks)
    keys = gradient.new_empty(count, dtype=_index_dtype(description.first_keys[-1]))
    sources = gradient.new_empty(count, dtype=_index_dtype(extent // layout.alignment))
    scales = gradient.new_empty(count, dtype=torch.float32) if is_scaled else None
    first_entry = first_source = 0
    for pullback, part in zip(pullbacks, parts, strict=True):
        bags = bags_of(bank, pullback.batch, part)
        programs = ceil_div(bags.id_count, IDS_TO_LOCATE)
        arguments = (*bags, description.records, (keys, sources, scales), first_entry, first_source, veto, layout)
        launch(entries_kernel, programs, *arguments)
        first_entry += bags.id_count + programs
        first_source += part.numel()
    return Sorted(*keys.sort(stable=True), sources, scales, gradient)
