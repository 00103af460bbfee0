"""The gradient of the per-sample weights.

    dweights[i] = share * dot(table[ids[i]], gradient[the bag of i])

A program owns a few ids. It runs before the update, and so reads the rows that the lookup read.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from pullback.ops.embedding.bags import (
    Bags,
    Placed,
    Uneven,
    at_places,
    bags_kernel,
    bags_of,
    load_rows,
    locate,
    placed,
    readable,
)
from pullback.ops.embedding.call import Pullback
from pullback.ops.embedding.forward import prepare_lookup
from pullback.ops.embedding.records import Records, width_of
from pullback.ops.embedding.snapshot import Snapshot
from pullback.ops.embedding.triton import heuristics as tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import opaque
from pullback.runtime.sizes import ceil_div


@bags_kernel
def weights_gradient_kernel(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    id_count: tl.tensor,
    batch_size: tl.tensor,
    row_stride: tl.tensor,
    uneven: Uneven | None,
    records: Records,
    gradient: tl.tensor,
    dweights: tl.tensor,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    bags = Bags(ids, offsets, weights, id_count, batch_size, row_stride, uneven)
    positions = tl.program_id(0) * IDS + tl.arange(0, IDS)
    entries = locate(bags, records, positions, LAYOUT)
    total = tl.zeros([IDS], tl.float32)
    for column in range(0, tl.max(width_of(records, entries.table, LAYOUT)), COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        values, exists = load_rows(records, entries, columns, DTYPES, LAYOUT)
        total += tl.sum(values * tl.load(at_places(gradient, entries.place, columns, LAYOUT), exists, 0.0), 1)
    tl.store(dweights + positions, total * entries.share, positions < id_count)


def weights_gradient(snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, dweights: Tensor) -> None:
    _launch(snapshot, placed(snapshot, pullback.batch), pullback.gradient, dweights)


@with_plans
def _launch(snapshot: Snapshot, batch: Placed, gradient: Tensor, dweights: Tensor) -> None:
    description = opaque(prepare_lookup, snapshot).description
    gradient = readable(gradient, description.layout.alignment)
    bags = bags_of(batch, description.layout.features, gradient)
    ids, columns = tiles.id_tile(max(snapshot.schema.widths), current_gpu())
    arguments = (*bags, description.records(), gradient, dweights, ids, columns, description.dtypes, description.layout)
    launch(weights_gradient_kernel, ceil_div(bags.id_count, ids), *arguments)
