"""The operators, their fakes, and an autograd function for each place that the tables' gradient can go."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding.call import Batch, LookupGradient
from pullback.ops.embedding.checks import check_tables, checked_batch, output_shape
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.linearised import empty_gradient
from pullback.ops.embedding.tables import CheckedTables, TableSet, is_not_none, table_set_of
from pullback.runtime._torch_compat import bare_apply, has_modes, is_lazy, is_transformed
from pullback.runtime.dispatch import Route
from pullback.runtime.ops import define_operator, needs_gradient, refuse_derivative, untracked
from pullback.runtime.plan import empty, run_planned

_BATCH = "Tensor ids, Tensor offsets, Tensor? weights, SymInt[] sizes"
# Each does host work at every call, which the graphs of torch.compile's "reduce-overhead" would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_FORWARD = f"(Tensor handle, Tensor[] tables, SymInt[] shape, ScalarType dtype, {_BATCH}) -> Tensor"
# The handle stands for the tables and their states. Unless it is declared mutated, a compiler drops the update.
_BACKWARD = f"(Tensor(a!) handle, Tensor gradient, bool updates, bool wanted, bool is_borrowed, {_BATCH}) -> Tensor"
_DENSE = f"(Tensor handle, Tensor[] tables, bool[] wanted, Tensor gradient, {_BATCH}) -> Tensor[]"

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def is_plain(tables: Sequence[Tensor], *others: Any) -> bool:
    """Whether torch's dispatcher would only pass the call on, so that the operators can be skipped."""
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
    table_set, out = table_set_of(handle), empty_output(batch[0], shape, dtype)
    table_set.bounds_errors.raise_reported()
    checked = table_set.checked(tables)
    DISPATCHER.run("forward", checked, tables, Batch(*batch), out)
    return out


def _run_backward(
    table_set: TableSet,
    tables: Sequence[Tensor],
    lookup: LookupGradient,
    updates: bool,
    wanted: bool,
    is_borrowed: bool,
) -> Tensor | None:
    """Returns the weights' gradient, if it is wanted."""
    optimizer, weights, dweights = table_set.optimizer if updates else None, lookup.batch.weights, None
    touches_tables = wanted or (optimizer is not None and optimizer.in_backward)
    checked = table_set.checked(tables) if touches_tables else table_set.last_checked(tables)
    if wanted and weights is not None:
        DISPATCHER.run("weights_gradient", checked, tables, lookup, dweights := empty_weights_gradient(weights))
    if optimizer is not None:
        optimizer.receive(checked, tables, lookup, is_borrowed)
    return dweights


def _backward(handle: Tensor, gradient: Tensor, updates: bool, wanted: bool, is_borrowed: bool, *batch: Any) -> Tensor:
    table_set, lookup = table_set_of(handle), LookupGradient(Batch(*batch), gradient)
    dweights = _run_backward(table_set, table_set.tables(), lookup, updates, wanted, is_borrowed)
    return gradient.new_empty(0) if dweights is None else dweights


def _zero_gradients(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], *_: Any) -> list[Tensor]:
    return [
        table.new_zeros(table.shape if want else 0, dtype=torch.promote_types(table.dtype, torch.float32))
        for table, want in zip(tables, wanted, strict=True)
    ]


def _dense(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, *batch: Any) -> Any:
    table_set, lookup = table_set_of(handle), LookupGradient(Batch(*batch), gradient)
    sums = _zero_gradients(handle, tables, wanted)
    if not lookup.is_empty and any(wanted):
        checked = table_set.checked(tables)
        targets = [own if want else None for own, want in zip(sums, wanted, strict=True)]
        DISPATCHER.run("dense_gradient", checked, targets, DISPATCHER.run("backward", checked, tables, lookup, wanted))
    return sums


def _explain(handle: Tensor, tables: Sequence[Tensor], shape: Any, dtype: torch.dtype, *batch: Any) -> list[Route]:
    """It makes no `CheckedTables`, which the table set would cache."""
    table_set, operations = table_set_of(handle), ["forward"]
    check_tables(table_set.schema, tables)
    if needs_gradient(Batch(*batch).weights):
        operations.append("weights_gradient")
    if any(map(needs_gradient, tables)):
        operations += ["backward", *_passes_after_backward(table_set, tables)]
    dtypes = [table.dtype for table in tables]
    return [DISPATCHER.explain(operation, tables[0], table_set.schema, dtypes) for operation in operations]


def _passes_after_backward(table_set: TableSet, tables: Sequence[Tensor]) -> list[str]:
    """As `EmbeddingTables._destination` decides."""
    if (optimizer := table_set.optimizer) is None:
        return ["dense_gradient" if table_set.ddp_size else "sparse_gradient"]
    is_dense = not optimizer.in_backward and (table_set.ddp_size or optimizer.is_hooked(tables))
    return ["dense_gradient", "update"] if is_dense else ["update"]


forward_operator = define_operator("embedding_forward", _FORWARD, _forward, _fake_forward, _TAGS, explain=_explain)
_backward_operator = define_operator("embedding_backward", _BACKWARD, _backward, _fake_backward, _TAGS)
_dense_operator = define_operator("embedding_dense_backward", _DENSE, _dense, _zero_gradients, _TAGS)
refuse_derivative(forward_operator, "a program from torch.export can look EmbeddingTables up, but cannot train them")


def _looked_up(
    handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    if is_plain(tables, *batch[:3]):
        return _forward(handle, tables, shape, dtype, *batch)
    out: Tensor = untracked(forward_operator, handle, tables, shape, dtype, *batch)
    return out


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError("EmbeddingTables has no second derivative, so its backward refuses create_graph=True")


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
        _refuse_second_derivative()
        tables, wanted, saved = ctx.tables, ctx.needs_input_grad[1], ctx.saved_tensors
        if tables is not None and any(map(operator.is_not, tables, (table_set := ctx.handle.table_set).tables())):
            raise RuntimeError(
                "this lookup read other tensors than the module's tables, as under functional_call or a "
                "parametrization. That needs trainable tables with sparse gradients, and no optimizer of pullback's"
            )
        if tables is not None and is_plain(tables, gradient, *saved):
            lookup = LookupGradient(Batch._make((*saved, ctx.sizes)), gradient)
            dweights = _run_backward(table_set, tables, lookup, ctx.updates, wanted, False)
        else:
            flags = ctx.updates, wanted, tables is None
            dweights = untracked(_backward_operator, ctx.handle, gradient, *flags, *saved, ctx.sizes)
        return None, dweights if wanted else None, None, None, None, None, None, None, None, None


class _Unkeyed:
    """Keeps the tables out of a plan's key, which has their `CheckedTables`. Only the `pytorch` backend reads them."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = tables

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return None, ()


def _check_and_look_up(
    checked: CheckedTables, unkeyed: _Unkeyed, dtype: torch.dtype, *given: Any
) -> tuple[Tensor, Tensor]:
    """Also returns the offsets, which may have been made from lengths."""
    batch = checked_batch(checked.schema, checked.device, *given)
    out = empty_output(batch.ids, output_shape(checked.schema, batch), dtype)
    DISPATCHER.run("forward", checked, unkeyed.tables, batch, out)
    return out, batch.offsets


class _PlainLookup(FusedLookup):
    """The usual call, whose checks are a part of its plan."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, weights: Tensor | None, proxy: Tensor | None, *rest: Any) -> Tensor:
        ((handle, tables, dtype, ids, offsets, lengths),) = rest
        handle.table_set.bounds_errors.raise_reported()
        checked = handle.table_set.checked(tables)
        arguments = checked, _Unkeyed(tables), dtype or checked.dtype, ids, offsets, weights, lengths
        results: tuple[Tensor, Tensor] = run_planned(_check_and_look_up, arguments, {})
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


class SparseLookup(torch.autograd.Function):
    """Gives the tables sparse gradients, for torch's optimizers."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *tables: Tensor) -> Tensor:
        handle, shape, dtype, batch = call
        ctx.table_set, ctx.sizes, ctx.tables = table_set_of(handle), batch.sizes, tables
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *(tables if ctx.needs_input_grad[1] else ()))
        return _looked_up(handle, tables, shape, dtype, *batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        ids, offsets, weights, *_ = ctx.saved_tensors
        lookup, tables = LookupGradient(Batch(ids, offsets, weights, ctx.sizes), gradient), ctx.tables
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
