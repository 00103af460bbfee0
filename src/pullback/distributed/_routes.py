"""Sort a batch's ids by the shard that holds their rows: the bucketizing step of TorchRec's input distribution.

Each feature has a *slot* (a bucket) for each shard of its table, and slots are numbered feature by feature. Where no
table has several and no id is dropped, a batch is in that order already, and is only checked.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.embedding.bounds import bad_bags, bad_offsets, describe_bad_id
from pullback.ops.embedding.call import FIRST_SLOT, IS_MEAN, ROWS, SHARD_ROWS, Assignment, Batch, Schema
from pullback.ops.embedding.dispatch import DISPATCHER, Target
from pullback.runtime._torch_compat import uncompiled
from pullback.runtime.ops import with_plans
from pullback.runtime.pickles import pickled_as
from pullback.runtime.plan import empty, opaque
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import Uploads, upload


class Routed(NamedTuple):
    ids: Tensor  # by slot, then by sample
    order: Tensor | None  # where each was; None if they have not moved
    mean_scales: Tensor | None  # in the batch's order
    lengths: Tensor  # [slot, sample]
    bounds_errors: Tensor  # each feature's count of bad ids; and last, whether the offsets are bad
    paddings: tuple[Tensor, ...] = ()  # each feature's count of padding ids, if a table has a padding row


@pickled_as("pullback.ops.embedding.routes.Routes")
class Routes:
    def __init__(self, schema: Schema, shard_rows: list[int]) -> None:
        """`shard_rows` is how many rows each table's shards hold, but for its last."""
        self.schema = schema
        rows, each = ([own[table] for table in schema.features] for own in (schema.rows, shard_rows))
        *first_slots, self.slots = itertools.accumulate(map(ceil_div, rows, each), initial=0)
        self.sorts = self.slots > len(rows) or not schema.bad_ids.reported
        self._fields: list[list[int]] = [
            rows,
            each,
            first_slots,
            [schema.poolings[table] == "mean" for table in schema.features],
        ]
        self._uploads = Uploads()

    @functools.cached_property
    def scales_means(self) -> bool:
        """A shard that sees only a part of a bag cannot take its mean, so each id carries 1 / the bag's length."""
        return self.sorts and "mean" in self.schema.poolings

    @functools.cached_property
    def padding_slots(self) -> list[int]:
        """Where each feature's padding goes, if a table has a padding row."""
        schema, each, first = self.schema, self._fields[SHARD_ROWS], self._fields[FIRST_SLOT]
        paddings = map(schema.padding_of, schema.features if schema.paddings else ())
        return [first[feature] + max(row, 0) // each[feature] for feature, row in enumerate(paddings)]

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return (len(self.schema.features), self.slots, self.sorts, self.scales_means), ()

    def fields_on(self, device: torch.device) -> Tensor:
        return self._uploads.get(None, device, lambda: upload(self._fields, device))

    @uncompiled
    def route(self, batch: Batch, dtype: torch.dtype) -> Routed:
        """It does not wait for the GPU. `dtype` is that of sums."""
        routed: Routed = _route(self, batch.ids, batch.offsets, dtype)
        return self._with_padding(routed, batch) if self.schema.paddings else routed

    def _with_padding(self, routed: Routed, batch: Batch) -> Routed:
        """Padding travels like any id, and its shard leaves it out. But a mean's length is taken here."""
        (ids, offsets, *_), features, samples = batch, self.schema.features, routed.lengths.shape[1]
        if samples == 0:
            return routed._replace(paddings=(routed.bounds_errors.new_zeros(len(features)),))
        rows = self._uploads.get(
            "padding", ids.device, lambda: upload([*map(self.schema.padding_of, features)], ids.device)
        )
        offsets, positions = offsets.long().clamp(0, len(ids)), torch.arange(len(ids), device=ids.device)
        bags = torch.searchsorted(offsets[1:-1], positions, right=True)
        is_padding = (ids == rows[bags // samples]) & (ids >= 0)
        counts = F.pad(is_padding.cumsum(0), (1, 0))[offsets].diff()
        if (scales := routed.mean_scales) is not None:
            is_mean = self.fields_on(ids.device)[IS_MEAN][bags // samples] != 0
            scales = 1 / (offsets.diff() - counts)[bags].where(is_mean, 1).clamp(min=1).to(scales.dtype)
        return routed._replace(mean_scales=scales, paddings=(counts.view(-1, samples).sum(1),))

    def error_in(self, batch: Batch) -> Exception:
        """Find on the host what `route` has reported."""
        ids, offsets = batch.ids.cpu().long(), batch.offsets.cpu().long()
        if (is_bad := bad_bags(offsets, len(ids))).any():
            return bad_offsets(int(is_bad.nonzero()[0]))
        bounds = offsets[:: (len(offsets) - 1) // len(self.schema.features)].tolist()
        for feature, (start, end) in enumerate(itertools.pairwise(bounds)):
            own = ids[start:end]
            for bad_id in own[(own < 0) | (own >= self._fields[ROWS][feature])][:1].tolist():
                return IndexError(describe_bad_id(self.schema, feature, bad_id))
        return RuntimeError("ids or offsets were bad when they were routed, and have been overwritten since")


@with_plans
def _route(routes: Routes, ids: Tensor, offsets: Tensor, dtype: torch.dtype) -> Routed:
    ids, offsets, features = ids.contiguous(), offsets.contiguous(), len(routes.schema.features)
    fields = opaque(Routes.fields_on, routes, ids.device)
    bounds_errors = empty(ids, (features + 1,), torch.int64).zero_()
    lengths, assignment = empty(ids, (routes.slots, (offsets.numel() - 1) // features), torch.int32), None
    if routes.sorts:
        slots = empty(ids, ids.shape, torch.int16 if routes.slots < 2**15 else torch.int32)
        mean_scales = empty(ids, ids.shape, dtype) if routes.scales_means else None
        assignment = Assignment(slots, empty(ids, ids.shape, torch.int64), mean_scales)
        lengths.zero_()
    else:
        lengths.view(-1).copy_(offsets.diff())
    bucketize = DISPATCHER.choose("bucketize", Target(ids.device, dtype), routes.schema, [dtype]).run
    bucketize(ids, offsets, fields, assignment, lengths, bounds_errors)
    if assignment is None:
        return Routed(ids if ids.dtype == torch.int64 else ids.long(), None, None, lengths, bounds_errors)
    order = assignment.slots.argsort(stable=True)
    return Routed(assignment.rows[order], order, assignment.mean_scales, lengths, bounds_errors)
