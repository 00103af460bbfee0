"""An autograd function for each place that the tables' gradient can go. `derivatives.py` differentiates them again."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding import ops
from pullback.ops.embedding.call import Batch, LookupGradient
from pullback.ops.embedding.derivatives import Lookup, differentiable_gradients
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.linearised import empty_gradient
from pullback.ops.embedding.ops import backward_operator, dense_operator, forward_operator, is_plain
from pullback.ops.embedding.tables import OTHER_TENSORS, table_set_of
from pullback.runtime._torch_compat import bare_apply, has_derivative_transform
from pullback.runtime.ops import untracked
from pullback.runtime.plan import run_planned


def _looked_up(
    handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    if is_plain(tables, *batch[:3]):
        return ops.forward(handle, tables, shape, dtype, *batch)
    out: Tensor = untracked(forward_operator, handle, tables, shape, dtype, *batch)
    return out


def _differentiably(
    ctx: Any, gradient: Tensor, batch: Batch, tables: Sequence[Tensor], needs: Sequence[bool], is_fused: bool = False
) -> Any:
    lookup = Lookup(ctx.handle, gradient.shape, gradient.dtype, batch.sizes, tables if is_fused else ())
    return differentiable_gradients(lookup, batch, tables, gradient, needs)


class FusedLookup(torch.autograd.Function):
    """Sends the tables' gradient to their optimizer. The tables are not inputs, since each input costs host time.

    The empty `anchor` makes autograd run the backward. So does `proxy`, one of the module's parameters, under
    `backward(inputs=list(model.parameters()))`.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weights: Tensor | None, proxy: Tensor | None, *rest: Any) -> Tensor:
        ids, offsets, sizes, handle, tables, *_ = rest
        ctx.sizes, ctx.handle, ctx.updates = sizes, handle, anchor is not None
        ctx.tables = None if torch.compiler.is_compiling() else tables
        ctx.save_for_backward(ids, offsets, weights)
        return _looked_up(*rest[3:], ids, offsets, weights, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tables, wanted, saved = ctx.tables, ctx.needs_input_grad[1], ctx.saved_tensors
        if tables is not None and any(map(operator.is_not, tables, (table_set := ctx.handle.table_set).tables())):
            raise RuntimeError(OTHER_TENSORS)
        if tables is not None and (torch.is_grad_enabled() or has_derivative_transform()):
            needs, batch = [wanted, *[ctx.updates] * len(tables)], Batch._make((*saved, ctx.sizes))
            dweights = _differentiably(ctx, gradient, batch, tables, needs, is_fused=True)[0]
        elif tables is not None and is_plain(tables, gradient, *saved):
            lookup = LookupGradient(Batch._make((*saved, ctx.sizes)), gradient)
            dweights = ops.run_backward(table_set, tables, lookup, ctx.updates, wanted, False)
        else:
            flags = ctx.updates, wanted, tables is None
            dweights = untracked(backward_operator, ctx.handle, gradient, *flags, *saved, ctx.sizes)
        return None, dweights if wanted else None, None, None, None, None, None, None, None, None


class _PlainLookup(FusedLookup):
    """The usual call, whose checks are a part of its plan."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weights: Tensor | None, proxy: Tensor | None, *rest: Any) -> Tensor:
        ((handle, tables, dtype, ids, offsets, lengths),) = rest
        handle.table_set.bounds_errors.raise_reported()
        checked = handle.table_set.checked(tables)
        arguments = checked, ops.Unkeyed(tables), dtype or checked.dtype, ids, offsets, weights, lengths
        if checked.cache is None:
            results: tuple[Tensor, Tensor] = run_planned(ops.check_and_look_up, arguments, {})
        else:  # a cache has work for the host at every call
            results = ops.check_and_look_up(*arguments)
        out, offsets = results
        ctx.sizes, ctx.handle, ctx.updates, ctx.tables = [], handle, anchor is not None, tables
        ctx.save_for_backward(ids, offsets, weights)
        return out


apply_plain_lookup = bare_apply(_PlainLookup)


class DenseLookup(torch.autograd.Function):
    """Gives the tables dense gradients, for DDP, FSDP and gradient hooks."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor | None, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        ctx.sizes, ctx.handle, shape, dtype, *tables = rest
        ctx.save_for_backward(ids, offsets, weights, *tables)
        return _looked_up(ctx.handle, tables, shape, dtype, ids, offsets, weights, ctx.sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, offsets, weights, *tables = ctx.saved_tensors
        batch, wanted, dweights = (ids, offsets, weights, ctx.sizes), list(ctx.needs_input_grad[7:]), None
        if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or has_derivative_transform()):
            needs = [ctx.needs_input_grad[0], *wanted]
            dweights, *dtables = _differentiably(ctx, gradient, Batch(*batch), tables, needs)
            return dweights, None, None, None, None, None, None, *dtables
        skips = is_plain(tables, gradient, ids, offsets, weights)
        if ctx.needs_input_grad[0]:
            of_weights = ops.weights_gradient if skips else functools.partial(untracked, ops.weights_operator)
            dweights = of_weights(ctx.handle, tables, gradient, *batch)
        dense = ops.dense_gradients if skips else functools.partial(untracked, dense_operator)
        sums = dense(ctx.handle, tables, wanted, gradient, *batch)
        dtables = [sums[n].to(table.dtype) if wanted[n] else None for n, table in enumerate(tables)]
        return dweights, None, None, None, None, None, None, *dtables


class SparseLookup(torch.autograd.Function):
    """Gives the tables sparse gradients, for torch's optimizers."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *tables: Tensor) -> Tensor:
        handle, shape, dtype, batch = call
        ctx.handle, ctx.table_set, ctx.sizes, ctx.tables = handle, table_set_of(handle), batch.sizes, tables
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *(tables if ctx.needs_input_grad[1] else ()))
        return _looked_up(handle, tables, shape, dtype, *batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, offsets, weights, *_ = ctx.saved_tensors
        lookup, tables = LookupGradient(Batch(ids, offsets, weights, ctx.sizes), gradient), ctx.tables
        if torch.is_grad_enabled() or has_derivative_transform():
            return None, *_differentiably(ctx, gradient, lookup.batch, tables, ctx.needs_input_grad[1:])
        dweights = weights.new_empty(weights.shape) if ctx.needs_input_grad[1] else None
        dtables: list[Tensor | None] = [None] * len(tables)
        checked = ctx.table_set.checked(tables)
        if dweights is not None:
            DISPATCHER.run("weights_gradient", checked, tables, lookup, dweights)
        wanted = ctx.needs_input_grad[2:]
        if lookup.is_empty:
            linearised = empty_gradient(checked.schema, gradient)
        else:
            linearised = DISPATCHER.run("backward", checked, tables, lookup, wanted)
        found = enumerate(DISPATCHER.run("sparse_gradient", checked, tables, linearised))
        for number, (rows, sums) in itertools.compress(found, wanted):
            values, shape = sums.to(tables[number].dtype), tables[number].shape
            with torch.sparse.check_sparse_tensor_invariants(enable=False):  # as an argument, it still warns
                dtables[number] = torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True)
        return None, dweights, *dtables
