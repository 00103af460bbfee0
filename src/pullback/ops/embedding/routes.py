"""Sort a batch's ids by the shard that holds their rows. `routes_kernel.py` does the work of `_assign` in Triton.

Each feature has a *slot* for each shard of its table, and slots are numbered feature by feature. Where no table has
several and no id is dropped, a batch is in that order already, and is only checked.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.embedding.call import Batch, Schema
from pullback.ops.embedding.faults import bad_bags, bad_offsets, describe_bad_id
from pullback.runtime._torch_compat import uncompiled
from pullback.runtime.dispatch import runs_kernels
from pullback.runtime.ops import with_plans
from pullback.runtime.plan import empty, opaque, unrecorded, without_plan
from pullback.runtime.sizes import ceil_div
from pullback.runtime.uploads import Uploads, upload

ROWS, SHARD_ROWS, FIRST_SLOT, IS_MEAN = range(4)


class Assignment(NamedTuple):
    """For each id. An id that is dropped gets the slot after the last."""

    slots: Tensor
    rows: Tensor  # within the shard
    shares: Tensor | None  # 1, or 1 / the bag's length


class Routed(NamedTuple):
    ids: Tensor  # by slot, then by sample
    order: Tensor | None  # where each was; None if they have not moved
    shares: Tensor | None  # where each id was
    lengths: Tensor  # [slot, sample]
    faults: Tensor  # each feature's count of bad ids; and last, whether the offsets are bad


class Routes:
    def __init__(self, schema: Schema, shard_rows: list[int]) -> None:
        """`shard_rows` is how many rows each table's shards hold, but for its last."""
        self.schema = schema
        rows, each = ([own[table] for table in schema.features] for own in (schema.rows, shard_rows))
        *first_slots, self.slots = itertools.accumulate(map(ceil_div, rows, each), initial=0)
        self.sorts = self.slots > len(rows) or not schema.bad_ids.reported
        # A shard then sees a part of a bag, and cannot count it.
        self.has_shares = self.sorts and "mean" in schema.poolings
        self._fields: list[list[int]] = [
            rows,
            each,
            first_slots,
            [schema.poolings[table] == "mean" for table in schema.features],
        ]
        self._uploads = Uploads()

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return (len(self.schema.features), self.slots, self.sorts, self.has_shares), ()

    def fields_on(self, device: torch.device) -> Tensor:
        return self._uploads.get(None, device, lambda: upload(self._fields, device))

    @uncompiled
    def route(self, batch: Batch, dtype: torch.dtype) -> Routed:
        """It does not wait for the GPU. `dtype` is that of sums."""
        routed: Routed = _route(self, batch.ids, batch.offsets, dtype)
        return routed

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
    fields, faults = opaque(Routes.fields_on, routes, ids.device), empty(ids, (features + 1,), torch.int64).zero_()
    lengths, assignment = empty(ids, (routes.slots, (offsets.numel() - 1) // features), torch.int32), None
    if routes.sorts:
        slots = empty(ids, ids.shape, torch.int16 if routes.slots < 2**15 else torch.int32)
        shares = empty(ids, ids.shape, dtype) if routes.has_shares else None
        assignment = Assignment(slots, empty(ids, ids.shape, torch.int64), shares)
        lengths.zero_()
    else:
        lengths.view(-1).copy_(offsets.diff())
    if runs_kernels(ids.device, dtype):
        with unrecorded():
            from pullback.ops.embedding.routes_kernel import assign
        assign(ids, offsets, fields, assignment, lengths, faults)
    else:
        without_plan("runs in PyTorch")
        _assign(ids, offsets, fields, assignment, lengths, faults)
    if assignment is None:
        return Routed(ids if ids.dtype == torch.int64 else ids.long(), None, None, lengths, faults)
    order = assignment.slots.argsort(stable=True)
    return Routed(assignment.rows[order], order, assignment.shares, lengths, faults)


def _assign(
    ids: Tensor, offsets: Tensor, fields: Tensor, assignment: Assignment | None, lengths: Tensor, faults: Tensor
) -> None:
    (slots, samples), ids, offsets = lengths.shape, ids.long(), offsets.long()
    if assignment is not None:
        assignment.slots.fill_(slots)
    faults[-1] = bad_bags(offsets, len(ids)).any()
    if samples == 0 or faults[-1]:
        return
    bag, inside = torch.repeat_interleave(offsets.diff()), slice(int(offsets[0]), int(offsets[-1]))
    rows, shard_rows, first_slot, is_mean = fields[:, bag // samples]
    ids = ids[inside]
    is_good = (ids >= 0) & (ids < rows)
    faults.index_add_(0, bag // samples, (~is_good).long())
    if assignment is not None:
        slot = first_slot + ids // shard_rows
        assignment.slots[inside], assignment.rows[inside] = slot.where(is_good, slots), ids % shard_rows
        lengths.view(-1).copy_(torch.bincount((slot * samples + bag % samples)[is_good], minlength=lengths.numel()))
        if assignment.shares is not None:
            assignment.shares[inside] = 1 / offsets.diff()[bag].where(is_mean != 0, 1).to(assignment.shares.dtype)
