"""The lookups that `nn.EmbeddingTables` calls. They pick the autograd function by where the tables' gradient goes."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Parameter

from pullback.ops.embedding.autograd import DenseLookup, FusedLookup, SparseLookup, apply_plain_lookup
from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.derivatives import Lookup, look_up_differentiably
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.host_tensor import HostTensor
from pullback.ops.embedding.ops import forward_operator
from pullback.ops.embedding.tables import TableSet, requires_grad, table_set_of
from pullback.runtime._torch_compat import has_derivative_transform, is_exporting
from pullback.runtime.ops import needs_gradient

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
    ids, offsets, weights, sizes = batch
    if (is_compiling := torch.compiler.is_compiling()) and is_exporting():
        exported: Tensor = forward_operator(handle, tables, shape, dtype, *batch)
        return exported
    if not is_compiling and has_derivative_transform():
        fused = tables if destination == "optimizer" and _are_fused(handle, tables) else ()
        return look_up_differentiably(Lookup(handle, shape, dtype, sizes, fused), batch, tables)
    trains = torch.is_grad_enabled() and (
        first_trained(tables) is not None if is_compiling else any(map(requires_grad, tables))
    )
    # `FusedLookup` differentiates only the module's own tensors, and frozen tables may have been gathered from those.
    if destination == "dense" and (trains or (not is_compiling and needs_gradient(weights))):
        dense: Tensor = DenseLookup.apply(weights, ids, offsets, sizes, handle, shape, dtype, *tables)
        return dense
    if trains and destination == "sparse":
        sparse_lookup = SparseLookup.apply
        if is_compiling:
            sparse_lookup = torch.compiler.disable(sparse_lookup, reason="sparse gradients cannot be compiled")
        sparse: Tensor = sparse_lookup((handle, shape, dtype, batch), batch.weights, *tables)
        return sparse
    if is_compiling:
        # torch 2.11 does not recompile when a parameter is unfrozen, so the update itself checks `requires_grad`.
        tables, trains = [table.detach() for table in tables], destination == "optimizer" and torch.is_grad_enabled()
    inputs = (anchor, weights, proxy) if trains else (None, weights, None)
    out: Tensor = FusedLookup.apply(*inputs, ids, offsets, sizes, handle, tables, shape, dtype)
    return out


def prefetch(table_set: TableSet, tables: list[Tensor], batch: Batch) -> None:
    if HostTensor in map(type, tables):  # others may be DTensors, which have no memory to check
        DISPATCHER.run("prefetch", table_set.checked(tables), tables, batch)


def _are_fused(handle: Tensor, tables: Sequence[Tensor]) -> bool:
    """Tensors that `functional_call` has put in the parameters' places get their gradients, and their tangents."""
    if all(isinstance(table, Parameter) for table in tables):
        return True
    optimizer, bases = table_set_of(handle).optimizer, map(torch.func.debug_unwrap, tables)
    if optimizer and optimizer.in_backward and any(isinstance(own, Parameter) and own.requires_grad for own in bases):
        raise NotImplementedError(
            "with in_backward=True, a gradient that reaches the tables through torch.func would not be applied. "
            "Give functional_call all the trainable tables, detached"
        )
    return False
