"""The gradient of the per-sample weights.

    dweights[i] = mean_scale * dot(table[ids[i]], gradient[the bag of i])

A program owns a few ids. It runs before the update, and so reads the rows that the lookup read.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.call import LookupGradient
from pullback.ops.embedding.tables import CheckedTables
from pullback.ops.embedding.triton import heuristics
from pullback.ops.embedding.triton.bags import (
    Bags,
    PlannedBatch,
    VariableBatch,
    bags_kernel,
    load_rows,
    locate,
    out_pointers,
    planned_batch,
    pooled_bags_of,
    readable,
)
from pullback.ops.embedding.triton.cache import reserve
from pullback.ops.embedding.triton.fwd import prepare_lookup
from pullback.ops.embedding.triton.metadata import Metadata, width_of
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div


@bags_kernel
def pullback_emb_bwd_weights(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    vbe: VariableBatch | None,
    paddings: tl.tensor | None,
    metadata: Metadata,
    gradient: tl.tensor,
    dweights: tl.tensor,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPES: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, vbe, paddings)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    located = locate(bags, metadata, positions, TRAITS)
    total = tl.zeros([IDS], tl.float32)
    for column in range(0, tl.max(width_of(metadata, located.table, TRAITS)), COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        values, exists = load_rows(metadata, located, columns, DTYPES, TRAITS)
        total += tl.sum(values * tl.load(out_pointers(gradient, located.out_offset, columns, TRAITS), exists, 0.0), 1)
    tl.store(dweights + positions, total * located.mean_scale, positions < id_count)


def weights_gradient(
    checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, dweights: Tensor
) -> None:
    reserve(checked, tables)
    _launch(checked, planned_batch(checked, lookup.batch), lookup.gradient, dweights)


@with_plans
def _launch(checked: CheckedTables, batch: PlannedBatch, gradient: Tensor, dweights: Tensor) -> None:
    info = opaque(prepare_lookup, checked).info
    gradient = readable(gradient, info.traits.alignment)
    bags = pooled_bags_of(batch, metadata := info.metadata(), info.traits, gradient)
    ids, columns = heuristics.id_tile(max(checked.schema.widths), current_gpu())
    arguments = (*bags, metadata, gradient, dweights, ids, columns, info.dtypes, info.traits)
    launch(pullback_emb_bwd_weights, ceil_div(bags.id_count, ids), *arguments)
