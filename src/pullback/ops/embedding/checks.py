"""Checks of the tables and of a lookup's arguments. Those that need the values of ids are in `bounds.py`."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.embedding.call import MAX_IDS, Batch, Schema
from pullback.runtime._torch_compat import is_exporting, is_fake
from pullback.runtime.checks import as_integer, check_device, check_float_dtype, check_index_dtype, check_tensor, surely

BatchSizes = Sequence[int] | Sequence[Sequence[int]] | None


def checked_batch(
    schema: Schema,
    device: torch.device,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    lengths: Tensor | None,
    batch_sizes: BatchSizes = None,
) -> Batch:
    if (offsets is None) == (lengths is None):
        raise TypeError(f"pass either offsets or lengths, but got {'neither' if offsets is None else 'both'}")
    name, given, extra = ("offsets", offsets, 1) if lengths is None else ("lengths", lengths, 0)
    assert given is not None
    holds = surely if is_exporting() else bool  # each Python call counts here
    for own_name, own in (("ids", ids), (name, given)):
        check_vector(own_name, own, device)
        check_index_dtype(own_name, own.dtype)
        if holds(own.shape[0] > MAX_IDS):
            raise ValueError(f"{own_name} must have at most {MAX_IDS} entries, but has {own.shape[0]}")
    offsets = given if lengths is None else torch.nn.functional.pad(given.cumsum(0), (1, 0))

    bags, features, sizes = offsets.shape[0] - 1, len(schema.features), _flat_sizes(schema, batch_sizes)
    if sizes and bags != sum(sizes):
        raise ValueError(f"{name} must have {sum(sizes) + extra} entries to fit batch_sizes, but has {bags + extra}")
    if not sizes and (holds(bags < 0) or holds(bags % features != 0)):
        raise ValueError(
            f"{name} must have {features} * B{' + 1' * extra} entries for B samples of {features} features, "
            f"but has {bags + extra}"
        )
    if weights is not None:
        check_vector("weights", weights, device)
        check_float_dtype("weights", weights.dtype)
        if weights.shape != ids.shape:
            raise ValueError(f"weights must have one entry for each of {len(ids)} ids, but has {len(weights)}")
    return Batch(ids, offsets, weights, sizes)


def output_shape(schema: Schema, batch: Batch) -> list[int]:
    widths = schema.feature_widths
    if not schema.is_pooled:
        return [batch.ids.shape[0], widths[0]]
    if not batch.sizes:
        return [(batch.offsets.shape[0] - 1) // len(widths), sum(widths)]
    ranks = len(batch.sizes) // len(widths)
    return [sum([size * widths[place // ranks] for place, size in enumerate(batch.sizes)])]


def check_vector(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor)
    if tensor.ndim != 1:
        raise ValueError(f"{name} must be flat, but has shape {list(tensor.shape)}")
    check_device(name, tensor.device, "the tables'", device)


def _flat_sizes(schema: Schema, batch_sizes: BatchSizes) -> list[int]:
    if batch_sizes is None:
        return []
    if not isinstance(batch_sizes, (list, tuple)):
        raise TypeError(f"batch_sizes must be a list, but got {type(batch_sizes).__name__}")
    rows = [row if isinstance(row, (list, tuple)) else [row] for row in batch_sizes]
    if len(rows) != len(schema.features) or any(len(row) != len(rows[0]) or not row for row in rows):
        raise ValueError(
            f"batch_sizes must have one size, or one equally long list of sizes, for each of {len(schema.features)} "
            f"features, but got {batch_sizes}"
        )
    sizes = [as_integer("each of batch_sizes", size) for row in rows for size in row]
    if any(size < 0 for size in sizes):
        raise ValueError(f"batch_sizes must not be negative, but got {batch_sizes}")
    return sizes


def check_tables(schema: Schema, tables: Sequence[Tensor]) -> None:
    first = tables[0]
    for name, table, *shape in zip(schema.names, tables, schema.rows, schema.widths, strict=True):
        check_float_dtype(f"table {name!r}", table.dtype)
        if list(table.shape) != shape or not table.is_contiguous():
            raise ValueError(
                f"table {name!r} must be a contiguous {shape}, but has shape {list(table.shape)} "
                f"and strides {list(table.stride())}"
            )
        if table.device != first.device:
            raise ValueError(f"table {name!r} must be on {first.device} like the first, but is on {table.device}")
        if (table.dtype == torch.float64) != (first.dtype == torch.float64):
            raise TypeError(f"all tables or none must be float64, but got {first.dtype} and {table.dtype}")
    if first.is_meta or any(map(is_fake, tables)):
        return
    spans = sorted((Tensor.data_ptr(x), x.nbytes, name) for name, x in zip(schema.names, tables, strict=True))
    for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
        if next_start < start + size:
            raise ValueError(f"tables {name!r} and {other!r} share memory. To share a table, name it twice in features")
