"""The operators and their fakes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding.call import MAX_IDS, Batch, LookupGradient
from pullback.ops.embedding.checks import check_tables, checked_batch, output_shape
from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.host_tensor import HostTensor
from pullback.ops.embedding.tables import CheckedTables, TableSet, is_not_none, table_set_of
from pullback.runtime._torch_compat import has_modes, is_lazy, is_transformed
from pullback.runtime.dispatch import Route
from pullback.runtime.ops import UNCAPTURED, by_sample, define_operator, map_through, needs_gradient, refuse_derivative
from pullback.runtime.plan import empty

_BATCH = "Tensor ids, Tensor offsets, Tensor? weights, SymInt[] sizes"
_FORWARD = f"(Tensor handle, Tensor[] tables, SymInt[] shape, ScalarType dtype, {_BATCH}) -> Tensor"
# The handle stands for the tables and their states. Unless it is declared mutated, a compiler drops the update.
_BACKWARD = f"(Tensor(a!) handle, Tensor gradient, bool updates, bool wanted, bool is_borrowed, {_BATCH}) -> Tensor"
_WEIGHTS = f"(Tensor handle, Tensor[] tables, Tensor gradient, {_BATCH}) -> Tensor"
_DENSE = f"(Tensor handle, Tensor[] tables, bool[] wanted, Tensor gradient, {_BATCH}) -> Tensor[]"

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}
_PLAIN_TABLES = {*_PLAIN, HostTensor}


def is_plain(tables: Sequence[Tensor], *others: Any) -> bool:
    """Whether torch's dispatcher would only pass the call on, so that the operators can be skipped."""
    if torch.compiler.is_compiling() or is_transformed() or has_modes():
        return False
    if not (_PLAIN_TABLES.issuperset(map(type, tables)) and _PLAIN.issuperset(map(type, others))):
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


def forward(handle: Tensor, tables: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *batch: Any) -> Tensor:
    table_set, out = table_set_of(handle), empty_output(batch[0], shape, dtype)
    (ids, offsets, _, sizes), features = batch, len(table_set.schema.features)
    bags = offsets.shape[0] - 1
    if max(ids.shape[0], bags + 1) > MAX_IDS or (not sizes and (bags < 0 or bags % features)):
        checked_batch(table_set.schema, ids.device, ids, offsets, None, None)  # it raises, as an export could not
    table_set.bounds_errors.raise_reported()
    checked = table_set.checked(tables)
    DISPATCHER.run("forward", checked, tables, Batch(*batch), out)
    return out


def run_backward(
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
    dweights = run_backward(table_set, table_set.tables(), lookup, updates, wanted, is_borrowed)
    return gradient.new_empty(0) if dweights is None else dweights


def _fake_weights_gradient(handle: Tensor, tables: Sequence[Tensor], gradient: Tensor, *batch: Any) -> Tensor:
    return empty_weights_gradient(batch[2])


def weights_gradient(handle: Tensor, tables: Sequence[Tensor], gradient: Tensor, *batch: Any) -> Any:
    """For these tables, which need not be the module's own."""
    return run_backward(table_set_of(handle), tables, LookupGradient(Batch(*batch), gradient), False, True, False)


def _zero_gradients(handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], *_: Any) -> list[Tensor]:
    return [
        table.new_zeros(table.shape if want else 0, dtype=torch.promote_types(table.dtype, torch.float32))
        for table, want in zip(tables, wanted, strict=True)
    ]


def dense_gradients(
    handle: Tensor, tables: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, *batch: Any
) -> Any:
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


def _with_tables_by_sample(operator: Any, size: int, axes: Sequence[Any], handle: Tensor, *arguments: Any) -> Any:
    """For `torch.func.vmap`. Kernels take only contiguous tables."""
    tables, *rest = arguments
    tables = [
        own if axis is None else own.movedim(axis, 0).contiguous() for own, axis in zip(tables, axes[1], strict=True)
    ]
    table_axes = [None if axis is None else 0 for axis in axes[1]]
    return by_sample(operator, size, (None, table_axes, *axes[2:]), handle, tables, *rest)


forward_operator = define_operator("embedding_forward", _FORWARD, forward, _fake_forward, UNCAPTURED, explain=_explain)
backward_operator = define_operator("embedding_backward", _BACKWARD, _backward, _fake_backward, UNCAPTURED)
dense_operator = define_operator("embedding_dense_backward", _DENSE, dense_gradients, _zero_gradients, UNCAPTURED)
weights_operator = define_operator(
    "embedding_weights_backward", _WEIGHTS, weights_gradient, _fake_weights_gradient, UNCAPTURED
)
map_through(forward_operator, _with_tables_by_sample)
map_through(weights_operator, _with_tables_by_sample)
map_through(dense_operator, _with_tables_by_sample)
map_through(backward_operator, by_sample)
refuse_derivative(forward_operator, "a program from torch.export can look EmbeddingTables up, but cannot train them")


class Unkeyed:
    """Keeps the tables out of a plan's key, which has their `CheckedTables`. Only the `pytorch` backend reads them."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = tables

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return None, ()


def check_and_look_up(
    checked: CheckedTables, unkeyed: Unkeyed, dtype: torch.dtype, *given: Any
) -> tuple[Tensor, Tensor]:
    """Also returns the offsets, which may have been made from lengths."""
    batch = checked_batch(checked.schema, checked.device, *given)
    out = empty_output(batch.ids, output_shape(checked.schema, batch), dtype)
    DISPATCHER.run("forward", checked, unkeyed.tables, batch, out)
    return out, batch.offsets
