"""The operators, their fakes, and an autograd function for each place that the tables' gradient can go."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pullback.ops.embedding.bank import bank_of
from pullback.ops.embedding.call import Batch, Pullback
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.terms import no_terms
from pullback.runtime._torch_compat import is_exporting
from pullback.runtime.operators import define_operator, refuse_derivative, untracked

_BATCH = "Tensor ids, Tensor offsets, Tensor? weights, SymInt[] sizes"
# Both do a little on the host at every call, which the graphs of torch.compile's "reduce-overhead" would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_FORWARD = f"(Tensor handle, Tensor[] tables, SymInt[] shape, ScalarType dtype, {_BATCH}) -> Tensor"
# The handle stands for the tables and their states. Unless it is declared mutated, a compiler drops the update.
_BACKWARD = f"(Tensor(a!) handle, Tensor gradient, bool updates, bool wanted, bool is_borrowed, {_BATCH}) -> Tensor"
_DENSE = f"(Tensor handle, Tensor[] tables, bool[] wanted, Tensor gradient, {_BATCH}) -> Tensor[]"

Destination = Literal["optimizer", "sparse", "dense"]


def empty_output(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return tables[0].new_empty(shape, dtype=dtype)


def empty_weights_gradient(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, *rest: Any) -> Tensor:
    weights = Batch(*rest[1:]).weights
    return weights.new_empty(weights.shape) if wanted and weights is not None else gradient.new_empty(0)


def _forward(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any) -> Tensor:
    bank, out = bank_of(handle), empty_output(handle, tables, shape, dtype)
    bank.faults.announce()
    path_for(tables[0]).forward(bank.checked(tables), tables, Batch(*batch), out)
    return out


def _backward(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, is_borrowed: bool, *batch: Any) -> Tensor:
    bank, pullback = bank_of(handle), Pullback(Batch(*batch), gradient)
    dweights = empty_weights_gradient(handle, gradient, updates, wanted, is_borrowed, *batch)
    tables, optimizer = bank.tables(), bank.optimizer if updates else None
    touches_tables = wanted or (optimizer is not None and optimizer.in_backward)
    snapshot = bank.checked(tables) if touches_tables else bank.last_checked(tables)
    if wanted:
        path_for(tables[0]).weights_gradient(snapshot, tables, pullback, dweights)
    if optimizer is not None:
        optimizer.receive(snapshot, tables, pullback, is_borrowed)
    return dweights


def _zero_gradients(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], *_: Any) -> list[Tensor]:
    return [
        table.new_zeros(table.shape if want else 0, dtype=torch.promote_types(table.dtype, torch.float32))
        for table, want in zip(tables, wanted, strict=True)
    ]


def _dense(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, *batch: Any) -> Any:
    bank, pullback, sums = bank_of(handle), Pullback(Batch(*batch), gradient), _zero_gradients(handle, tables, wanted)
    if not pullback.is_empty and any(wanted):
        path, snapshot = path_for(tables[0]), bank.checked(tables)
        targets = [own if want else None for own, want in zip(sums, wanted, strict=True)]
        path.add_terms(snapshot, targets, path.terms_of(snapshot, tables, pullback, wanted))
    return sums


_forward_operator = define_operator("embedding_forward", _FORWARD, _forward, empty_output, _TAGS)
_backward_operator = define_operator("embedding_backward", _BACKWARD, _backward, empty_weights_gradient, _TAGS)
_dense_operator = define_operator("embedding_dense_backward", _DENSE, _dense, _zero_gradients, _TAGS)
refuse_derivative(_forward_operator, "a program from torch.export can look EmbeddingTables up, but cannot train them")


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError("EmbeddingTables has no second derivative, so its backward refuses create_graph=True")


class _FusedLookup(torch.autograd.Function):
    """The tables are no inputs, for each would cost the host time. An empty `anchor` makes the backward run.

    So does one parameter, the `witness`, for `backward(inputs=list(model.parameters()))`.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weights: Tensor | None, witness: Tensor | None, *rest: Any) -> Tensor:
        ids, offsets, sizes, handle, tables, *_ = rest
        ctx.sizes, ctx.handle, ctx.updates = sizes, handle, anchor is not None
        ctx.tables = None if torch.compiler.is_compiling() else tables
        ctx.save_for_backward(ids, offsets, weights)
        out: Tensor = untracked(_forward_operator, *rest[3:], ids, offsets, weights, sizes)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        if ctx.tables is not None and any(map(operator.is_not, ctx.tables, bank_of(ctx.handle).tables())):
            raise RuntimeError(
                "this lookup read other tensors than the module's tables, as under functional_call or a "
                "parametrization. That needs trainable tables with sparse gradients, and no optimizer of pullback's"
            )
        wanted, flags = ctx.needs_input_grad[1], (ctx.updates, ctx.needs_input_grad[1], ctx.tables is None)
        dweights = untracked(_backward_operator, ctx.handle, gradient, *flags, *ctx.saved_tensors, ctx.sizes)
        return None, dweights if wanted else None, None, None, None, None, None, None, None, None


class _DenseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor | None, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        ctx.sizes, ctx.handle, shape, dtype, *tables = rest
        ctx.save_for_backward(ids, offsets, weights, *tables)
        out: Tensor = untracked(_forward_operator, ctx.handle, tables, shape, dtype, ids, offsets, weights, ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ids, offsets, weights, *tables = ctx.saved_tensors
        batch, wanted, dweights = (ids, offsets, weights, ctx.sizes), list(ctx.needs_input_grad[7:]), None
        if ctx.needs_input_grad[0]:
            dweights = untracked(_backward_operator, ctx.handle, gradient, False, True, True, *batch)
        sums = untracked(_dense_operator, ctx.handle, tables, wanted, gradient, *batch)
        dtables = [sums[n].to(table.dtype) if wanted[n] else None for n, table in enumerate(tables)]
        return dweights, None, None, None, None, None, None, *dtables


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
        path, snapshot = path_for(tables[0]), ctx.bank.checked(tables)
        if dweights is not None:
            path.weights_gradient(snapshot, tables, pullback, dweights)
        wanted = ctx.needs_input_grad[2:]
        terms = no_terms(ctx.bank.schema, gradient)
        terms = terms if pullback.is_empty else path.terms_of(snapshot, tables, pullback, wanted)
        found = enumerate(path.row_gradients(snapshot, tables, terms))
        for number, (rows, sums) in itertools.compress(found, wanted):
            values, shape = sums.to(tables[number].dtype), tables[number].shape
            with torch.sparse.check_sparse_tensor_invariants(enable=False):  # as an argument, it still warns
                dtables[number] = torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True)
        return None, dweights, *dtables


def look_up(
    tables: list[Tensor],
    destination: Destination,
    handle: Tensor,
    anchor: Tensor,
    witness: Tensor | None,
    batch: Batch,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """A differentiable lookup of a checked batch."""
    trains = torch.is_grad_enabled() and any([table.requires_grad for table in tables])  # noqa: C419
    if is_exporting():
        exported: Tensor = _forward_operator(handle, tables, shape, dtype, *batch)
        return exported
    ids, offsets, weights, sizes = batch
    if trains and destination == "dense":
        dense: Tensor = _DenseLookup.apply(weights, ids, offsets, sizes, handle, shape, dtype, *tables)
        return dense
    if trains and destination == "sparse":
        sparse_lookup = _SparseLookup.apply
        if torch.compiler.is_compiling():
            sparse_lookup = torch.compiler.disable(sparse_lookup, reason="sparse gradients cannot be compiled")
        sparse: Tensor = sparse_lookup((handle, shape, dtype, batch), batch.weights, *tables)
        return sparse
    if torch.compiler.is_compiling():
        # torch 2.11 does not compile anew when a parameter is unfrozen, so the update itself must look.
        tables, trains = [table.detach() for table in tables], destination == "optimizer" and torch.is_grad_enabled()
    inputs = (anchor, weights, witness) if trains else (None, weights, None)
    fused: Tensor = _FusedLookup.apply(*inputs, ids, offsets, sizes, handle, tables, shape, dtype)
    return fused
