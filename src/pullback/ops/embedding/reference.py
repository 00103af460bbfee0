"""The specification and the CPU path, in PyTorch operators. It reads ids on the host, so bad ones raise at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Batch, Pullback, Schema, Update, first_bags, segments
from pullback.ops.embedding.faults import announce_id, bad_bags, bad_offsets
from pullback.ops.embedding.rounding import round_stochastically
from pullback.ops.embedding.rules import norm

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


def forward(bank: Bank, tables: Sequence[Tensor], batch: Batch, out: Tensor) -> None:
    schema, dtype = bank.schema, _sum_dtype(tables[0])
    if not schema.is_pooled:
        out.zero_()
    for number, (table, entries, parts, bad_ids) in enumerate(_features(schema, batch, out, dtype)):
        if len(bad_ids) and schema.bad_ids.reported:
            announce_id(schema, number, int(bad_ids[0]))
        elif len(bad_ids):
            bank.faults.buffers(out.device)[1][table] += len(bad_ids)
        sizes = [len(part) for part in parts]
        starts = torch.searchsorted(entries.targets, torch.arange(sum(sizes), device=out.device))
        sums = _weighted_sums(tables[table], entries.rows, entries.scales, starts)
        for part, values in zip(parts, sums.split(sizes), strict=True):
            part.copy_(values)


def weights_gradient(bank: Bank, tables: Sequence[Tensor], pullback: Pullback, dweights: Tensor) -> None:
    dtype = _sum_dtype(tables[0])
    dweights.zero_()
    for feature in _features(bank.schema, *pullback, dtype):
        gradient = feature.whole.to(dtype)
        pieces = (field.split(ELEMENTS_AT_ONCE // gradient.shape[1]) for field in feature.entries)
        for piece in map(Entries._make, zip(*pieces, strict=True)):
            products = tables[feature.table][piece.rows] * gradient[piece.targets]
            dweights[piece.positions] = (products.sum(1) * piece.shares).to(dweights.dtype)


def _row_gradients(
    schema: Schema, pullbacks: Sequence[Pullback], wanted: Sequence[bool], dtype: torch.dtype
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each wanted table: its number, the rows that were looked up, and their summed gradients."""
    features = [feature for pullback in pullbacks for feature in _features(schema, *pullback, dtype)]
    for table in itertools.compress(range(len(wanted)), wanted):
        users = [feature for feature in features if feature.table == table]
        if not users:
            like = pullbacks[0].gradient
            yield table, like.new_empty(0, dtype=torch.int64), like.new_empty((0, schema.widths[table]), dtype=dtype)
            continue
        gradients = [user.whole for user in users]
        firsts = itertools.accumulate(map(len, gradients), initial=0)
        sources = torch.cat([user.entries.targets + first for user, first in zip(users, firsts, strict=False)])
        scales = torch.cat([user.entries.scales for user in users])
        keys, order = torch.cat([user.entries.rows for user in users]).sort(stable=True)
        rows, counts = keys.unique_consecutive(return_counts=True)
        yield (
            table,
            rows,
            _weighted_sums(torch.cat(gradients), sources[order], scales[order], counts.cumsum(0) - counts),
        )


def row_gradients(
    bank: Bank, tables: Sequence[Tensor], pullback: Pullback, wanted: Sequence[bool]
) -> list[tuple[int, Tensor, Tensor]]:
    return list(_row_gradients(bank.schema, [pullback], wanted, _sum_dtype(tables[0])))


def update_tables(bank: Bank, tables: Sequence[Tensor], pullbacks: Sequence[Pullback], update: Update) -> None:
    if update.veto is not None and update.veto.item():
        return
    dtype, step = _sum_dtype(tables[0]), int(update.clock[0]) + 1
    if update.factor is not None:
        pullbacks = [Pullback(batch, gradient.to(dtype) * update.factor) for batch, gradient in pullbacks]
    if (limit := update.max_gradient) is not None:
        pullbacks = [Pullback(batch, gradient.to(dtype).clamp(-limit, limit)) for batch, gradient in pullbacks]

    # A rule may be a user's, and raise. So nothing is stored until every table's results are there.
    stores = []
    trained = [states is not None for states in update.states]
    for number, rows, g in _row_gradients(bank.schema, pullbacks, trained, dtype):
        if len(rows) == 0:
            continue
        table, states = tables[number], [state.view(len(state), -1) for state in update.states[number] or ()]
        old = tuple(state[rows].to(dtype) for state in states)
        w, new = update.rule.twin(table[rows].to(dtype), g, old, update.values, step, g.shape[1])
        if update.max_norm is not None:
            w = w * (update.max_norm / norm(w)).clamp(max=1)
        if update.rounds_stochastically and table.itemsize == 2:
            w = round_stochastically(w, table.dtype, update.seed, step, number, rows)
        for target, values in zip((table, *states), (w, *new), strict=True):
            stores.append((target, rows, values.to(target.dtype).expand(len(rows), target.shape[1])))
    for target, rows, values in stores:
        target.detach().index_copy_(0, rows, values)
    update.clock[0] += bool(stores)
