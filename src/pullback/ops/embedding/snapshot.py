"""Tables and optimizer states as they were last seen, with all that follows from that.

Kernels reach them by address, and a user may replace any of them at any time, of which torch gives no notice. So they
are looked at before each use. Every look is a `map` of a built-in function, and runs no Python for each table.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.embedding.call import Schema
from pullback.ops.embedding.faults import Faults
from pullback.ops.embedding.terms import index_dtype
from pullback.runtime.checks import check_float_dtype
from pullback.runtime.uploads import Uploads, upload

LOOKUP_VECTOR = 8  # the most elements that a thread of the lookup loads at once

requires_grad, is_not_none = operator.attrgetter("requires_grad"), functools.partial(operator.is_not, None)
_dtype_of, _shape_of, _bytes_of = map(operator.attrgetter, ("dtype", "shape", "nbytes"))


class Memory(NamedTuple):
    """All that kernels take for granted about some tables."""

    device: torch.device  # the first one's. On another device, a table has another address.
    addresses: list[int]
    dtypes: list[torch.dtype]
    shapes: list[torch.Size]
    is_contiguous: bool

    def alignment(self, widest: int) -> int:
        """In elements."""
        return math.gcd(
            widest, *(start // dtype.itemsize for start, dtype in zip(self.addresses, self.dtypes, strict=True))
        )


def memory_of(tables: Sequence[Tensor]) -> Memory:
    return Memory(
        tables[0].device,
        [*map(Tensor.data_ptr, tables)],
        [*map(_dtype_of, tables)],
        [*map(_shape_of, tables)],
        all(map(Tensor.is_contiguous, tables)),
    )


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, set(dtypes))


class Snapshot:
    """Of tables that passed their checks. It holds none of them, so one that is replaced is freed."""

    def __init__(self, schema: Schema, faults: Faults, tables: Sequence[Tensor]) -> None:
        _check(schema, tables)
        self.schema, self.faults, self.memory = schema, faults, memory_of(tables)
        self.device, self.dtype = self.memory.device, promoted(self.memory.dtypes)
        self.uploads = Uploads()
        # Tables that have only moved take the same plans. A string remembers its hash.
        self._key = repr((schema, self.device, self.memory.dtypes, self.memory.alignment(LOOKUP_VECTOR)))

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return self._key, ()

    def first_keys(self) -> Tensor:
        def build() -> Tensor:
            keys = self.schema.first_keys
            return upload(keys, self.device).to(index_dtype(keys[-1]))

        return self.uploads.get("first keys", self.device, build)


def _check(schema: Schema, tables: Sequence[Tensor]) -> None:
    first = tables[0]
    for name, table, *shape in zip(schema.names, tables, schema.rows, schema.widths, strict=True):
        check_float_dtype(f"table {name!r}", table.dtype)
        if list(table.shape) != shape or not table.is_contiguous():
            raise ValueError(
                f"table {name!r} must be a contiguous {shape}, but has shape {list(table.shape)} "
                f"and strides {list(table.stride())}"
            )
        if table.device != first.device:
            raise ValueError(f"table {name!r} must be on {first.device} like the first, but is on {table.device}")
        if (table.dtype == torch.float64) != (first.dtype == torch.float64):
            raise TypeError(f"all tables or none must be float64, but got {first.dtype} and {table.dtype}")
    spans = sorted((x.data_ptr(), x.nbytes, name) for name, x in zip(schema.names, tables, strict=True))
    for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
        if next_start < start + size and not first.is_meta:
            raise ValueError(f"tables {name!r} and {other!r} share memory. To share a table, name it twice in features")


class Trained:
    """The optimizer's part of a snapshot, which a lookup need not look at: the tables that train, and their states."""

    def __init__(self, parameters: Sequence[Tensor], states: Sequence[dict[str, Tensor]], names: Iterable[str]) -> None:
        self.parameters, self.flags = parameters, tuple(map(requires_grad, parameters))
        self.numbers = frozenset(itertools.compress(itertools.count(), self.flags))
        self.frozen = frozenset(range(len(parameters))) - self.numbers
        self.states = [
            tuple(own[name] for name in names) if flag else None for own, flag in zip(states, self.flags, strict=True)
        ]
        self._first = parameters[0].device, parameters[0].dtype
        self._all_states = [state for own in states for state in own.values()]
        self._spans = _spans_of(self._all_states)
        addresses = [own and [state.data_ptr() for state in own] for own in self.states]
        self.key = repr(addresses)  # a string remembers its hash

    def has_parameters(self, parameters: Sequence[Tensor]) -> bool:
        first = parameters[0]
        return (
            all(map(operator.is_, parameters, self.parameters))
            and tuple(map(requires_grad, parameters)) == self.flags
            and (first.device, first.dtype) == self._first
        )

    def has_states(self, states: Sequence[dict[str, Tensor]]) -> bool:
        found = [*itertools.chain.from_iterable(map(dict.values, states))]
        return all(map(operator.is_, found, self._all_states)) and _spans_of(found) == self._spans


def _spans_of(states: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return [*map(Tensor.data_ptr, states)], [*map(_bytes_of, states)]
