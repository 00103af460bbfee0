"""The lookups that `nn.EmbeddingTables` calls. They pick the autograd function by where the tables' gradient goes."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.ops import DenseLookup, FusedLookup, SparseLookup, apply_plain_lookup, forward_operator
from pullback.ops.embedding.tables import requires_grad
from pullback.runtime._torch_compat import is_exporting

Destination = Literal["optimizer", "sparse", "dense"]


def first_trained(parameters: Sequence[Tensor]) -> Tensor | None:
    if torch.compiler.is_compiling():
        return next((own for own in parameters if own.requires_grad), None)
    return next(filter(requires_grad, parameters), None)


def look_up_plainly(
    tables: list[Tensor],
    handle: Tensor,
    anchor: Tensor | None,
    proxy: Tensor | None,
    dtype: torch.dtype | None,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    lengths: Tensor | None,
) -> Tensor:
    """The fast path, for unchecked arguments that pass `is_plain`. See `FusedLookup` for `anchor` and `proxy`."""
    out: Tensor = apply_plain_lookup(anchor, weights, proxy, (handle, tables, dtype, ids, offsets, lengths))
    return out


def look_up(
    tables: list[Tensor],
    destination: Destination,
    handle: Tensor,
    anchor: Tensor,
    proxy: Tensor | None,
    batch: Batch,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """A differentiable lookup of a checked batch."""
    trains = torch.is_grad_enabled() and first_trained(tables) is not None
    if is_exporting():
        exported: Tensor = forward_operator(handle, tables, shape, dtype, *batch)
        return exported
    ids, offsets, weights, sizes = batch
    if trains and destination == "dense":
        dense: Tensor = DenseLookup.apply(weights, ids, offsets, sizes, handle, shape, dtype, *tables)
        return dense
    if trains and destination == "sparse":
        sparse_lookup = SparseLookup.apply
        if torch.compiler.is_compiling():
            sparse_lookup = torch.compiler.disable(sparse_lookup, reason="sparse gradients cannot be compiled")
        sparse: Tensor = sparse_lookup((handle, shape, dtype, batch), batch.weights, *tables)
        return sparse
    if torch.compiler.is_compiling():
        # torch 2.11 does not recompile when a parameter is unfrozen, so the update itself checks `requires_grad`.
        tables, trains = [table.detach() for table in tables], destination == "optimizer" and torch.is_grad_enabled()
    inputs = (anchor, weights, proxy) if trains else (None, weights, None)
    fused: Tensor = FusedLookup.apply(*inputs, ids, offsets, sizes, handle, tables, shape, dtype)
    return fused
