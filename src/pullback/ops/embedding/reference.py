"""The specification and the CPU path, in PyTorch operators. It reads ids on the host, so bad ones raise at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.embedding.bounds import bad_bags, bad_offsets, raise_or_warn
from pullback.ops.embedding.call import Assignment, Batch, LookupGradient, Schema, Update, first_bags, output_slices
from pullback.ops.embedding.host_tensor import as_ordinary
from pullback.ops.embedding.linearised import LinearisedGradient, flat, index_dtype
from pullback.ops.embedding.rules import norm
from pullback.ops.embedding.tables import CheckedTables
from pullback.runtime.random import random_words

ELEMENTS_AT_ONCE = 2**20
STREAMS_PER_STEP = 65599  # of random bits: each table has its own stream in each step
SMALLEST_NORMAL_HALF = 2.0**-14


class Indices(NamedTuple):
    """The ids of one feature that name a row."""

    positions: Tensor  # in the batch's ids
    rows: Tensor
    targets: Tensor  # in the feature's part of the output
    mean_scales: Tensor  # 1, or 1 / the bag's length
    scales: Tensor  # the mean scales times the per-sample weights


class Feature(NamedTuple):
    table: int
    indices: Indices
    parts: list[Tensor]  # views of the output or its gradient, which together are [targets, width]
    bad_ids: Tensor

    @property
    def whole(self) -> Tensor:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)


def _sum_dtype(table: Tensor) -> torch.dtype:
    return torch.promote_types(table.dtype, torch.float32)


def _weighted_sums(vectors: Tensor, picks: Tensor, scales: Tensor, starts: Tensor) -> Tensor:
    """Sums of `scales * vectors[picks]` from each of `starts` to the next, in the dtype of `scales`."""
    if len(picks) == 0:
        return scales.new_zeros((len(starts), vectors.shape[1]))
    if vectors.dtype != scales.dtype:
        used, picks = picks.unique(return_inverse=True)
        vectors = vectors[used].to(scales.dtype)
    return F.embedding_bag(picks, vectors.detach(), starts, mode="sum", per_sample_weights=scales.detach())


def _features(schema: Schema, batch: Batch, out: Tensor, dtype: torch.dtype) -> Iterator[Feature]:
    offsets, bounds = batch.offsets.long(), first_bags(schema, batch)
    lengths = offsets.diff()
    if (is_bad := bad_bags(offsets, len(batch.ids))).any():
        raise bad_offsets(int(is_bad.nonzero()[0]))
    starts = offsets[bounds].clamp(0, len(batch.ids)).tolist()  # the lone offset of an empty batch bounds no bag
    if not schema.is_pooled:
        all_parts = [[out[start:end]] for start, end in itertools.pairwise(starts)]
    elif batch.sizes:
        all_parts = [
            [out[place : place + size * width].unflatten(0, (size, width)) for size, width, place in ranks]
            for ranks in output_slices(schema, batch.sizes)
        ]
    else:
        all_parts = [[columns] for columns in out.split(schema.feature_widths, 1)]

    for feature, table in enumerate(schema.features):
        own = slice(starts[feature], starts[feature + 1])
        positions = torch.arange(own.start, own.stop, device=out.device)
        own_lengths = lengths[bounds[feature] : bounds[feature + 1]]
        bags, ids = torch.repeat_interleave(own_lengths), batch.ids[own].long()
        ones = torch.ones_like(ids, dtype=dtype)
        exists = (ids >= 0) & (ids < schema.rows[table])
        is_padding = exists & (ids == schema.padding_of(table)) & schema.is_pooled
        counted = own_lengths - torch.bincount(bags[is_padding], minlength=len(own_lengths))
        mean_scales = ones / counted[bags] if schema.poolings[table] == "mean" else ones
        scales = mean_scales if batch.weights is None else mean_scales * batch.weights[own].to(dtype)
        targets = bags if schema.is_pooled else positions - own.start
        indices = Indices(positions, ids * exists, targets, mean_scales, scales)
        bad_ids = ids[~exists]
        if not (is_used := (exists | schema.bad_ids.reads_first_row) & ~is_padding).all():
            indices = Indices._make(field[is_used] for field in indices)
        yield Feature(table, indices, all_parts[feature], bad_ids)


def forward(checked: CheckedTables, tables: Sequence[Tensor], batch: Batch, out: Tensor) -> None:
    schema, dtype = checked.schema, _sum_dtype(tables[0])
    if not schema.is_pooled:
        out.zero_()
    for number, (table, indices, parts, bad_ids) in enumerate(_features(schema, batch, out, dtype)):
        if len(bad_ids) and schema.bad_ids.reported:
            raise_or_warn(schema, number, int(bad_ids[0]))
        elif len(bad_ids):
            checked.bounds_errors.buffers(out.device)[1][table] += len(bad_ids)
        sizes = [len(part) for part in parts]
        starts = torch.searchsorted(indices.targets, torch.arange(sum(sizes), device=out.device))
        sums = _weighted_sums(tables[table], indices.rows, indices.scales, starts)
        for part, values in zip(parts, sums.split(sizes), strict=True):
            part.copy_(values)


def prefetch(checked: CheckedTables, tables: Sequence[Tensor], batch: Batch) -> None:
    """Bring the batch's rows of host tables into the cache, on another stream. This backend has no cache."""


def weights_gradient(
    checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, dweights: Tensor
) -> None:
    """The gradient of the per-sample weights."""
    dtype = _sum_dtype(tables[0])
    dweights.zero_()
    for feature in _features(checked.schema, *lookup, dtype):
        gradient = feature.whole.to(dtype)
        pieces = (field.split(ELEMENTS_AT_ONCE // gradient.shape[1]) for field in feature.indices)
        for piece in map(Indices._make, zip(*pieces, strict=True)):
            products = tables[feature.table][piece.rows] * gradient[piece.targets]
            dweights[piece.positions] = (products.sum(1) * piece.mean_scales).to(dweights.dtype)


def backward(
    checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, wanted: Sequence[bool]
) -> LinearisedGradient:
    """Linearise a lookup's ids. Padding, and tables that are not wanted, get the key that is ignored."""
    gradient, first_keys, listed = lookup.gradient.contiguous(), checked.schema.first_keys, []
    for table, indices, parts, _ in _features(checked.schema, lookup.batch, gradient, _sum_dtype(tables[0])):
        places = [
            int(part.storage_offset()) + torch.arange(len(part), device=part.device) * part.stride(0) for part in parts
        ]
        sources = torch.cat(places)[indices.targets] - int(gradient.storage_offset())
        is_trained = (indices.rows != checked.schema.padding_of(table)) & wanted[table]
        keys = (indices.rows + first_keys[table]).where(is_trained, first_keys[-1])
        listed.append((keys, sources, indices.scales))
    keys, sources, scales = map(torch.cat, zip(*listed, strict=True))
    return LinearisedGradient(keys.to(index_dtype(first_keys[-1])), sources, scales.detach(), flat(gradient), unit=1)


def _summed_rows(schema: Schema, linearised: LinearisedGradient) -> Iterator[tuple[Tensor, Tensor]]:
    linearised, first_keys = linearised.in_units(1), schema.first_keys
    keys, order = linearised.keys.sort(stable=True)
    bounds, scales = torch.searchsorted(keys, keys.new_tensor(first_keys)).tolist(), linearised.all_scales()
    scales = scales.to(torch.promote_types(scales.dtype, linearised.gradient.dtype))
    for table, width in enumerate(schema.widths):
        own = slice(0 if bounds[0] else bounds[table], 0 if bounds[0] else bounds[table + 1])  # SKIP_UPDATE sorts first
        rows, counts = keys[own].unique_consecutive(return_counts=True)
        sources, picks = linearised.sources[order[own]].unique(return_inverse=True)
        vectors = linearised.gradient.unfold(0, width, 1)[sources] if len(rows) else scales.new_empty((0, width))
        sums = _weighted_sums(vectors, picks, scales[order[own]], counts.cumsum(0) - counts)
        yield rows.long() - first_keys[table], sums


def sparse_gradient(
    checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient
) -> list[tuple[Tensor, Tensor]]:
    """For each table: the rows that were looked up, and their summed gradients."""
    return list(_summed_rows(checked.schema, linearised))


def squared_norms(checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient) -> Tensor:
    """The squared norm of each table's gradient."""
    return torch.stack([sums.square().sum() for _, sums in _summed_rows(checked.schema, linearised)])


def dense_gradient(checked: CheckedTables, targets: Sequence[Tensor | None], linearised: LinearisedGradient) -> None:
    """Add into a dense gradient for each table. A table without a target must have no indices."""
    for target, (rows, sums) in zip(targets, _summed_rows(checked.schema, linearised), strict=True):
        if target is not None:
            target[rows] += sums


def _round_stochastically(x: Tensor, dtype: torch.dtype, seed: Tensor, step: int, table: int, rows: Tensor) -> Tensor:
    """`x` holds the given `rows` of a table in fp32. `triton/apply_rule.py` draws the same bits.

    Random bits are added below the last bit that is kept, and then cut off, so a representable value stays as it is.
    """
    stream = seed.new_tensor(step * STREAMS_PER_STEP + table)
    words = random_words(seed, stream, rows[:, None], torch.arange(x.shape[1], device=x.device))
    cut = 13 if dtype == torch.float16 else 16
    # Subnormal halves are spaced like the smallest normal ones, so they are rounded up there.
    is_subnormal = (x.abs() < SMALLEST_NORMAL_HALF) & (dtype == torch.float16)
    lift = torch.where(is_subnormal, torch.full_like(x, SMALLEST_NORMAL_HALF).copysign(x), 0)
    bits = ((x + lift).view(torch.int32) + (words >> (32 - cut)).int()) >> cut << cut
    return torch.where(x.isnan(), x, bits.view(torch.float32) - lift).to(dtype)


def update(checked: CheckedTables, tables: Sequence[Tensor], linearised: LinearisedGradient, update: Update) -> None:
    """Sum each row's gradient, and apply the rule to that row."""
    dtype, step = _sum_dtype(tables[0]), int(update.clock[0]) + 1
    if (limit := update.max_gradient) is not None:
        linearised = linearised._replace(gradient=linearised.gradient.to(dtype).clamp(-limit, limit))

    # A rule may be a user's, and raise. So nothing is stored until every table's results are there.
    stores = []
    for number, (rows, g) in enumerate(_summed_rows(checked.schema, linearised)):
        if len(rows) == 0:
            continue
        table, states = tables[number], [as_ordinary(own).view(len(own), -1) for own in update.states[number] or ()]
        old = tuple(state[rows].to(dtype) for state in states)
        settings, own_step = update.values[update.groups[number]], step - update.missed_steps[number]
        w, new = update.rule.twin(table[rows].to(dtype), g.to(dtype), old, settings, own_step, g.shape[1])
        if update.max_norm is not None:
            w = w * (update.max_norm / norm(w)).clamp(max=1)
        if update.rounds_stochastically and table.itemsize == 2:
            w = _round_stochastically(w, table.dtype, update.seed, step, number, rows)
        for target, values in zip((table, *states), (w, *new), strict=True):
            stores.append((target, rows, values.to(target.dtype).expand(len(rows), target.shape[1])))
    for target, rows, values in stores:
        target.detach().index_copy_(0, rows, values)
    update.clock[0] += bool(stores)


def bucketize(
    ids: Tensor, offsets: Tensor, fields: Tensor, assignment: Assignment | None, lengths: Tensor, bounds_errors: Tensor
) -> None:
    """Assign each id to the slot of its shard, and count it into that slot's bag; see `distributed/_routes.py`."""
    (slots, samples), ids, offsets = lengths.shape, ids.long(), offsets.long()
    if assignment is not None:
        assignment.slots.fill_(slots)
    bounds_errors[-1] = bad_bags(offsets, len(ids)).any()
    if samples == 0 or bounds_errors[-1]:
        return
    bag, inside = torch.repeat_interleave(offsets.diff()), slice(int(offsets[0]), int(offsets[-1]))
    rows, shard_rows, first_slot, is_mean = fields[:, bag // samples]
    ids = ids[inside]
    is_good = (ids >= 0) & (ids < rows)
    bounds_errors.index_add_(0, bag // samples, (~is_good).long())
    if assignment is not None:
        slot = first_slot + ids // shard_rows
        assignment.slots[inside], assignment.rows[inside] = slot.where(is_good, slots), ids % shard_rows
        lengths.view(-1).copy_(torch.bincount((slot * samples + bag % samples)[is_good], minlength=lengths.numel()))
        if assignment.mean_scales is not None:
            counts = offsets.diff()[bag].where(is_mean != 0, 1)
            assignment.mean_scales[inside] = 1 / counts.to(assignment.mean_scales.dtype)
