"""The operators, their fakes, and an autograd function for each place that the tables' gradient can go."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pullback.ops.embedding.api import checked_batch, output_shape
from pullback.ops.embedding.bank import Bank, bank_of
from pullback.ops.embedding.call import Batch, Pullback
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.snapshot import Snapshot, is_not_none, requires_grad
from pullback.ops.embedding.terms import no_terms
from pullback.runtime._torch_compat import bare_apply, has_modes, is_exporting, is_lazy, is_transformed
from pullback.runtime.ops import define_operator, refuse_derivative, untracked
from pullback.runtime.plan import empty, run_planned

_BATCH = "Tensor ids, Tensor offsets, Tensor? weights, SymInt[] sizes"
# Both do a little on the host at every call, which the graphs of torch.compile's "reduce-overhead" would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_FORWARD = f"(Tensor handle, Tensor[] tables, SymInt[] shape, ScalarType dtype, {_BATCH}) -> Tensor"
# The handle stands for the tables and their states. Unless it is declared mutated, a compiler drops the update.
_BACKWARD = f"(Tensor(a!) handle, Tensor gradient, bool updates, bool wanted, bool is_borrowed, {_BATCH}) -> Tensor"
_DENSE = f"(Tensor handle, Tensor[] tables, bool[] wanted, Tensor gradient, {_BATCH}) -> Tensor[]"

Destination = Literal["optimizer", "sparse", "dense"]

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def is_plain(tables: Sequence[Tensor], *others: Any) -> bool:
    """Whether the dispatcher would only pass the call on, so that the operators can be skipped."""
    if torch.compiler.is_compiling() or is_transformed() or has_modes():
        return False
    if not _PLAIN.issuperset(map(type, (*tables, *others))):
        return False
    return not (tables[0].is_meta or any(map(is_lazy, filter(is_not_none, others))))


def empty_output(ids: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty(ids, shape, dtype)


def empty_weights_gradient(weights: Tensor) -> Tensor:
    return weights.new_empty(weights.shape)


def _fake_forward(
    handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return tables[0].new_empty(shape, dtype=dtype)


def _fake_backward(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, *rest: Any) -> Tensor:
    weights = Batch(*rest[1:]).weights
    return empty_weights_gradient(weights) if wanted and weights is not None else gradient.new_empty(0)


def _forward(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any) -> Tensor:
    bank, out = bank_of(handle), empty_output(batch[0], shape, dtype)
    bank.faults.announce()
    snapshot = bank.checked(tables)
    path_for(snapshot).forward(snapshot, tables, Batch(*batch), out)
    return out


def _pull_back(
    bank: Bank, tables: Sequence[Tensor], pullback: Pullback, updates: bool, wanted: bool, is_borrowed: bool
) -> Tensor | None:
    """Returns the weights' gradient, if it is wanted."""
    optimizer, weights, dweights = bank.optimizer if updates else None, pullback.batch.weights, None
    touches_tables = wanted or (optimizer is not None and optimizer.in_backward)
    snapshot = bank.checked(tables) if touches_tables else bank.last_checked(tables)
    if wanted and weights is not None:
        path_for(snapshot).weights_gradient(snapshot, tables, pullback, dweights := empty_weights_gradient(weights))
    if optimizer is not None:
        optimizer.receive(snapshot, tables, pullback, is_borrowed)
    return dweights


def _backward(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, is_borrowed: bool, *batch: Any) -> Tensor:
    bank, pullback = bank_of(handle), Pullback(Batch(*batch), gradient)
    dweights = _pull_back(bank, bank.tables(), pullback, updates, wanted, is_borrowed)
    return gradient.new_empty(0) if dweights is None else dweights


def _zero_gradients(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], *_: Any) -> list[Tensor]:
    return [
        table.new_zeros(table.shape if want else 0, dtype=torch.promote_types(table.dtype, torch.float32))
        for table, want in zip(tables, wanted, strict=True)
    ]


def _dense(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, *batch: Any) -> Any:
    bank, pullback, sums = bank_of(handle), Pullback(Batch(*batch), gradient), _zero_gradients(handle, tables, wanted)
    if not pullback.is_empty and any(wanted):
        path = path_for(snapshot := bank.checked(tables))
        targets = [own if want else None for own, want in zip(sums, wanted, strict=True)]
        path.add_terms(snapshot, targets, path.terms_of(snapshot, tables, pullback, wanted))
    return sums


_forward_operator = define_operator("embedding_forward", _FORWARD, _forward, _fake_forward, _TAGS)
_backward_operator = define_operator("embedding_backward", _BACKWARD, _backward, _fake_backward, _TAGS)
_dense_operator = define_operator("embedding_dense_backward", _DENSE, _dense, _zero_gradients, _TAGS)
refuse_derivative(_forward_operator, "a program from torch.export can look EmbeddingTables up, but cannot train them")


def _looked_up(
    handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    if is_plain(tables, *batch[:3]):
        return _forward(handle, tables, shape, dtype, *batch)
    out: Tensor = untracked(_forward_operator, handle, tables, shape, dtype, *batch)
    return out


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
        return _looked_up(*rest[3:], ids, offsets, weights, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        tables, wanted, saved = ctx.tables, ctx.needs_input_grad[1], ctx.saved_tensors
        if tables is not None and any(map(operator.is_not, tables, (bank := ctx.handle.bank).tables())):
            raise RuntimeError(
                "this lookup read other tensors than the module's tables, as under functional_call or a "
                "parametrization. That needs trainable tables with sparse gradients, and no optimizer of pullback's"
            )
        if tables is not None and is_plain(tables, gradient, *saved):
            pullback = Pullback(Batch._make((*saved, ctx.sizes)), gradient)
            dweights = _pull_back(bank, tables, pullback, ctx.updates, wanted, False)
        else:
            flags = ctx.updates, wanted, tables is None
            dweights = untracked(_backward_operator, ctx.handle, gradient, *flags, *saved, ctx.sizes)
        return None, dweights if wanted else None, None, None, None, None, None, None, None, None


class _Unkeyed:
    """Tables, on their way through a plan to the PyTorch path. Their snapshot speaks for them."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = tables

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return None, ()


def _check_and_look_up(snapshot: Snapshot, unkeyed: _Unkeyed, dtype: torch.dtype, *given: Any) -> tuple[Tensor, Tensor]:
    """Also returns the offsets, which may have been made from lengths."""
    batch = checked_batch(snapshot.schema, snapshot.device, *given)
    out = empty_output(batch.ids, output_shape(snapshot.schema, batch), dtype)
    path_for(snapshot).forward(snapshot, unkeyed.tables, batch, out)
    return out, batch.offsets


class _PlainLookup(_FusedLookup):
    """The usual call, whose checks are a part of its plan."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weights: Tensor | None, witness: Tensor | None, *rest: Any) -> Tensor:
        ((handle, tables, dtype, ids, offsets, lengths),) = rest
        handle.bank.faults.announce()
        snapshot = handle.bank.checked(tables)
        arguments = snapshot, _Unkeyed(tables), dtype or snapshot.dtype, ids, offsets, weights, lengths
        results: tuple[Tensor, Tensor] = run_planned(_check_and_look_up, arguments, {})
        out, offsets = results
        ctx.sizes, ctx.handle, ctx.updates, ctx.tables = [], handle, anchor is not None, tables
        ctx.save_for_backward(ids, offsets, weights)
        return out


_apply_plain_lookup = bare_apply(_PlainLookup)


class _DenseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor | None, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        ctx.sizes, ctx.handle, shape, dtype, *tables = rest
        ctx.save_for_backward(ids, offsets, weights, *tables)
        return _looked_up(ctx.handle, tables, shape, dtype, ids, offsets, weights, ctx.sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ids, offsets, weights, *tables = ctx.saved_tensors
        batch, wanted, dweights = (ids, offsets, weights, ctx.sizes), list(ctx.needs_input_grad[7:]), None
        skips = is_plain(tables, gradient, ids, offsets, weights)
        if ctx.needs_input_grad[0]:
            backward = _backward if skips else functools.partial(untracked, _backward_operator)
            dweights = backward(ctx.handle, gradient, False, True, True, *batch)
        dense = _dense if skips else functools.partial(untracked, _dense_operator)
        sums = dense(ctx.handle, tables, wanted, gradient, *batch)
        dtables = [sums[n].to(table.dtype) if wanted[n] else None for n, table in enumerate(tables)]
        return dweights, None, None, None, None, None, None, *dtables


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *tables: Tensor) -> Tensor:
        handle, shape, dtype, batch = call
        ctx.bank, ctx.sizes, ctx.tables = bank_of(handle), batch.sizes, tables
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *(tables if ctx.needs_input_grad[1] else ()))
        return _looked_up(handle, tables, shape, dtype, *batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ids, offsets, weights, *_ = ctx.saved_tensors
        pullback, tables = Pullback(Batch(ids, offsets, weights, ctx.sizes), gradient), ctx.tables
        dweights = weights.new_empty(weights.shape) if ctx.needs_input_grad[1] else None
        dtables: list[Tensor | None] = [None] * len(tables)
        path = path_for(snapshot := ctx.bank.checked(tables))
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


def first_trained(parameters: Sequence[Tensor]) -> Tensor | None:
    if torch.compiler.is_compiling():
        return next((own for own in parameters if own.requires_grad), None)
    return next(filter(requires_grad, parameters), None)


def look_up_plainly(
    tables: list[Tensor],
    handle: Tensor,
    anchor: Tensor | None,
    witness: Tensor | None,
    dtype: torch.dtype | None,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    lengths: Tensor | None,
) -> Tensor:
    """For unchecked arguments that are plain. With the `anchor`, the tables' gradient goes to their optimizer."""
    out: Tensor = _apply_plain_lookup(anchor, weights, witness, (handle, tables, dtype, ids, offsets, lengths))
    return out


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
    trains = torch.is_grad_enabled() and first_trained(tables) is not None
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
