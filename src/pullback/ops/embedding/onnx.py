"""A lookup in operators that ONNX has; see `runtime/onnx.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.embedding.call import NO_PADDING, Batch, Schema, first_bags


def look_up_for_onnx(schema: Schema, tables: Sequence[Tensor], batch: Batch, dtype: torch.dtype) -> Tensor:
    ids, offsets, wide = batch.ids.long(), batch.offsets.long(), torch.promote_types(tables[0].dtype, torch.float32)
    # Each id's bag is one less than the offsets that it has reached. ONNX has no search.
    bags = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
    lengths, bounds = (offsets[1:] - offsets[:-1]).to(wide), first_bags(schema, batch)
    parts: list[Tensor] = []

    for feature, table in enumerate(schema.features):
        first, end, count = bounds[feature], bounds[feature + 1], schema.rows[table]
        is_own, exists = (bags >= first) & (bags < end), (ids >= 0) & (ids < count)
        is_kept = schema.bad_ids.reads_first_row or schema.bad_ids.reported
        is_used, counted = is_own if is_kept else is_own & exists, lengths
        if schema.is_pooled and (padding := schema.padding_of(table)) != NO_PADDING:
            is_used = is_used & (ids != padding)
            counted = lengths.scatter_add(0, bags * is_own, -(is_own & (ids == padding)).to(wide))
        positions = is_used.nonzero()[:, 0]
        # To report a bad id, read past the table's end. Gather would take a negative one.
        rows = ids.masked_fill(~exists, 0 if schema.bad_ids.reads_first_row else count).index_select(0, positions)
        vectors, own_bags = tables[table].index_select(0, rows).to(wide), bags.index_select(0, positions)
        if batch.weights is not None:
            vectors = vectors * batch.weights.index_select(0, positions).to(wide)[:, None]
        if schema.poolings[table] == "mean":
            vectors = vectors / counted.index_select(0, own_bags)[:, None]
        targets, height = (own_bags - first, end - first) if schema.is_pooled else (positions, ids.shape[0])
        zeros = parts.pop() if parts and not schema.is_pooled else vectors.new_zeros((height, schema.widths[table]))
        parts.append(zeros.scatter_add(0, targets[:, None].expand_as(vectors), vectors))

    if not (schema.is_pooled and batch.sizes):
        return torch.cat(parts, 1).to(dtype)
    ranks = len(batch.sizes) // len(parts)
    slices = [part.split(list(batch.sizes[place * ranks :][:ranks])) for place, part in enumerate(parts)]
    return torch.cat([own[rank].flatten() for rank in range(ranks) for own in slices]).to(dtype)
