"""The two operators, their fakes, and the autograd function that joins them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding.bank import bank_of
from pullback.ops.embedding.call import Batch, Pullback
from pullback.ops.embedding.paths import path_for
from pullback.runtime._torch_compat import is_exporting
from pullback.runtime.operators import define_operator, refuse_derivative, untracked

_BATCH = "Tensor ids, Tensor offsets, Tensor? weights, SymInt[] sizes"
# Both do a little on the host at every call, which the graphs of torch.compile's "reduce-overhead" would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_FORWARD = f"(Tensor handle, Tensor[] tables, SymInt[] shape, ScalarType dtype, {_BATCH}) -> Tensor"
# The handle stands for the tables and their states. Unless it is declared mutated, a compiler drops the update.
_BACKWARD = f"(Tensor(a!) handle, Tensor gradient, bool updates, bool weights_wanted, {_BATCH}) -> Tensor"


def empty_output(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return tables[0].new_empty(shape, dtype=dtype)


def empty_weights_gradient(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, *batch: Any) -> Tensor:
    weights = Batch(*batch).weights
    return weights.new_empty(weights.shape) if wanted and weights is not None else gradient.new_empty(0)


def _forward(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any) -> Tensor:
    bank, out = bank_of(handle), empty_output(handle, tables, shape, dtype)
    bank.faults.announce()
    bank.refuse_replication()
    path_for(bank, tables).forward(bank, tables, Batch(*batch), out)
    return out


def _backward(handle: Tensor, gradient: Tensor, updates: bool, weights_wanted: bool, *batch: Any) -> Tensor:
    bank, pullback = bank_of(handle), Pullback(Batch(*batch), gradient)
    dweights = empty_weights_gradient(handle, gradient, updates, weights_wanted, *batch)
    if weights_wanted:
        tables = bank.tables()
        path_for(bank, tables).weights_gradient(bank, tables, pullback, dweights)
    if updates and bank.optimizer is not None:
        bank.optimizer.receive(bank, pullback)
    return dweights


_forward_operator = define_operator("embedding_forward", _FORWARD, _forward, empty_output, _TAGS)
_backward_operator = define_operator("embedding_backward", _BACKWARD, _backward, empty_weights_gradient, _TAGS)
refuse_derivative(_forward_operator, "a program from torch.export can look EmbeddingTables up, but cannot train them")


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError("EmbeddingTables has no second derivative, so its backward refuses create_graph=True")


class _FusedLookup(torch.autograd.Function):
    """The tables are no inputs of this function. An empty `anchor` that needs a gradient makes its backward run."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, weights: Tensor | None, ids: Tensor, offsets: Tensor, *rest: Any
    ) -> Tensor:
        sizes, handle, tables, *_ = rest
        ctx.sizes, ctx.handle, ctx.updates = sizes, handle, anchor is not None
        ctx.tables = None if torch.compiler.is_compiling() else tables
        ctx.save_for_backward(ids, offsets, weights)
        out: Tensor = untracked(_forward_operator, *rest[1:], ids, offsets, weights, sizes)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        if ctx.tables is not None and any(map(operator.is_not, ctx.tables, bank_of(ctx.handle).tables())):
            raise RuntimeError(
                "this lookup read other tensors than the module's tables, as under functional_call or a "
                "parametrization. That needs trainable tables with sparse gradients, and no optimizer of pullback's"
            )
        wanted = ctx.needs_input_grad[1]
        dweights = untracked(
            _backward_operator, ctx.handle, gradient, ctx.updates, wanted, *ctx.saved_tensors, ctx.sizes
        )
        return None, dweights if wanted else None, None, None, None, None, None, None, None


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *tables: Tensor) -> Tensor:
        handle, shape, dtype, batch = call
        ctx.bank, ctx.sizes, ctx.tables = bank_of(handle), batch.sizes, tables
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *(tables if ctx.needs_input_grad[1] else ()))
        out: Tensor = untracked(_forward_operator, handle, tables, shape, dtype, *batch)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ids, offsets, weights, *_ = ctx.saved_tensors
        pullback, tables = Pullback(Batch(ids, offsets, weights, ctx.sizes), gradient), ctx.tables
        dweights = weights.new_empty(weights.shape) if ctx.needs_input_grad[1] else None
        dtables: list[Tensor | None] = [None] * len(tables)
        path = path_for(ctx.bank, tables)
        if dweights is not None:
            path.weights_gradient(ctx.bank, tables, pullback, dweights)
        for number, rows, sums in path.row_gradients(ctx.bank, tables, pullback, ctx.needs_input_grad[2:]):
            values, shape = sums.to(tables[number].dtype), tables[number].shape
            with torch.sparse.check_sparse_tensor_invariants(enable=False):  # as an argument, it still warns
                dtables[number] = torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True)
        return None, dweights, *dtables


def look_up(
    tables: list[Tensor],
    is_fused: bool,
    handle: Tensor,
    anchor: Tensor,
    batch: Batch,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """A differentiable lookup of a checked batch."""
    trains = torch.is_grad_enabled() and any([table.requires_grad for table in tables])  # noqa: C419
    if is_exporting():
        exported: Tensor = _forward_operator(handle, tables, shape, dtype, *batch)
        return exported
    if trains and not is_fused:
        sparse_lookup = _SparseLookup.apply
        if torch.compiler.is_compiling():
            sparse_lookup = torch.compiler.disable(sparse_lookup, reason="sparse gradients cannot be compiled")
        sparse: Tensor = sparse_lookup((handle, shape, dtype, batch), batch.weights, *tables)
        return sparse
    if torch.compiler.is_compiling():
        # torch 2.11 does not compile anew when a parameter is unfrozen, so the update itself must look.
        tables, trains = [table.detach() for table in tables], is_fused and torch.is_grad_enabled()
    ids, offsets, weights, sizes = batch
    arguments = (anchor if trains else None, weights, ids, offsets, sizes, handle, tables, shape, dtype)
    fused: Tensor = _FusedLookup.apply(*arguments)
    return fused
