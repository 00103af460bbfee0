"""The specification and the CPU path, in PyTorch operators. It reads ids on the host, so bad ones raise at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.embedding.call import Batch, Pullback, Schema, Update, first_bags, segments
from pullback.ops.embedding.faults import announce_id, bad_bags, bad_offsets
from pullback.ops.embedding.rounding import round_stochastically
from pullback.ops.embedding.rules import norm
from pullback.ops.embedding.snapshot import Snapshot
from pullback.ops.embedding.terms import Terms, flat, index_dtype

ELEMENTS_AT_ONCE = 2**20


class Entries(NamedTuple):
    """The ids of one feature that name a row."""

    positions: Tensor  # in the batch's ids
    rows: Tensor
    targets: Tensor  # in the feature's part of the output
    shares: Tensor  # 1, or 1 / the bag's length
    scales: Tensor  # the shares times the per-sample weights


class Feature(NamedTuple):
    table: int
    entries: Entries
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
            for ranks in segments(schema, batch.sizes)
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
        shares = ones / own_lengths[bags] if schema.poolings[table] == "mean" else ones
        scales = shares if batch.weights is None else shares * batch.weights[own].to(dtype)
        entries = Entries(positions, ids * exists, bags if schema.is_pooled else positions - own.start, shares, scales)
        bad_ids = ids[~exists]
        if len(bad_ids) and not schema.bad_ids.reads_first_row:
            entries = Entries._make(field[exists] for field in entries)
        yield Feature(table, entries, all_parts[feature], bad_ids)


def forward(snapshot: Snapshot, tables: Sequence[Tensor], batch: Batch, out: Tensor) -> None:
    schema, dtype = snapshot.schema, _sum_dtype(tables[0])
    if not schema.is_pooled:
        out.zero_()
    for number, (table, entries, parts, bad_ids) in enumerate(_features(schema, batch, out, dtype)):
        if len(bad_ids) and schema.bad_ids.reported:
            announce_id(schema, number, int(bad_ids[0]))
        elif len(bad_ids):
            snapshot.faults.buffers(out.device)[1][table] += len(bad_ids)
        sizes = [len(part) for part in parts]
        starts = torch.searchsorted(entries.targets, torch.arange(sum(sizes), device=out.device))
        sums = _weighted_sums(tables[table], entries.rows, entries.scales, starts)
        for part, values in zip(parts, sums.split(sizes), strict=True):
            part.copy_(values)


def weights_gradient(snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, dweights: Tensor) -> None:
    dtype = _sum_dtype(tables[0])
    dweights.zero_()
    for feature in _features(snapshot.schema, *pullback, dtype):
        gradient = feature.whole.to(dtype)
        pieces = (field.split(ELEMENTS_AT_ONCE // gradient.shape[1]) for field in feature.entries)
        for piece in map(Entries._make, zip(*pieces, strict=True)):
            products = tables[feature.table][piece.rows] * gradient[piece.targets]
            dweights[piece.positions] = (products.sum(1) * piece.shares).to(dweights.dtype)


def terms_of(snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, wanted: Sequence[bool]) -> Terms:
    """For the wanted tables alone."""
    gradient, first_keys, listed = pullback.gradient.contiguous(), snapshot.schema.first_keys, []
    for table, entries, parts, _ in _features(snapshot.schema, pullback.batch, gradient, _sum_dtype(tables[0])):
        places = [
            int(part.storage_offset()) + torch.arange(len(part), device=part.device) * part.stride(0) for part in parts
        ]
        sources = torch.cat(places)[entries.targets] - int(gradient.storage_offset())
        keys = entries.rows + first_keys[table] if wanted[table] else torch.full_like(entries.rows, first_keys[-1])
        listed.append((keys, sources, entries.scales))
    keys, sources, scales = map(torch.cat, zip(*listed, strict=True))
    return Terms(keys.to(index_dtype(first_keys[-1])), sources, scales.detach(), flat(gradient), unit=1)


def _row_gradients(schema: Schema, terms: Terms) -> Iterator[tuple[Tensor, Tensor]]:
    terms, first_keys = terms.in_units(1), schema.first_keys
    keys, order = terms.keys.sort(stable=True)
    bounds, scales = torch.searchsorted(keys, keys.new_tensor(first_keys)).tolist(), terms.all_scales()
    scales = scales.to(torch.promote_types(scales.dtype, terms.gradient.dtype))
    for table, width in enumerate(schema.widths):
        own = slice(0 if bounds[0] else bounds[table], 0 if bounds[0] else bounds[table + 1])  # a veto sorts first
        rows, counts = keys[own].unique_consecutive(return_counts=True)
        sources, picks = terms.sources[order[own]].unique(return_inverse=True)
        vectors = terms.gradient.unfold(0, width, 1)[sources] if len(rows) else scales.new_empty((0, width))
        sums = _weighted_sums(vectors, picks, scales[order[own]], counts.cumsum(0) - counts)
        yield rows.long() - first_keys[table], sums


def row_gradients(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms) -> list[tuple[Tensor, Tensor]]:
    """For each table: the rows that have terms, and their gradients."""
    return list(_row_gradients(snapshot.schema, terms))


def squared_norms(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms) -> Tensor:
    """Of each table's gradient."""
    return torch.stack([sums.square().sum() for _, sums in _row_gradients(snapshot.schema, terms)])


def add_terms(snapshot: Snapshot, targets: Sequence[Tensor | None], terms: Terms) -> None:
    """Into a dense gradient for each table. One that has none must have no terms."""
    for target, (rows, sums) in zip(targets, _row_gradients(snapshot.schema, terms), strict=True):
        if target is not None:
            target[rows] += sums


def update_tables(snapshot: Snapshot, tables: Sequence[Tensor], terms: Terms, update: Update) -> None:
    dtype, step = _sum_dtype(tables[0]), int(update.clock[0]) + 1
    if (limit := update.max_gradient) is not None:
        terms = terms._replace(gradient=terms.gradient.to(dtype).clamp(-limit, limit))

    # A rule may be a user's, and raise. So nothing is stored until every table's results are there.
    stores = []
    for number, (rows, g) in enumerate(_row_gradients(snapshot.schema, terms)):
        if len(rows) == 0:
            continue
        table, states = tables[number], [state.view(len(state), -1) for state in update.states[number] or ()]
        old = tuple(state[rows].to(dtype) for state in states)
        w, new = update.rule.twin(
            table[rows].to(dtype), g.to(dtype), old, update.values, step - update.missed_steps[number], g.shape[1]
        )
        if update.max_norm is not None:
            w = w * (update.max_norm / norm(w)).clamp(max=1)
        if update.rounds_stochastically and table.itemsize == 2:
            w = round_stochastically(w, table.dtype, update.seed, step, number, rows)
        for target, values in zip((table, *states), (w, *new), strict=True):
            stores.append((target, rows, values.to(target.dtype).expand(len(rows), target.shape[1])))
    for target, rows, values in stores:
        target.detach().index_copy_(0, rows, values)
    update.clock[0] += bool(stores)
