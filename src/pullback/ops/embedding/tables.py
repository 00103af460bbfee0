"""`TableSet`: one module's tables, bounds errors and optimizer, which operators reach through a handle.

Kernels reach tables by address, and torch gives no notice when a user replaces one. So the tables are checked before
each use, with a `map` of a built-in function for each property, which runs no Python for each table.
"""

import collections
import functools
import itertools
import math
import operator
import secrets
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.bounds import BoundsErrors
from pullback.ops.embedding.cache import RowCache
from pullback.ops.embedding.call import LookupGradient, Schema
from pullback.ops.embedding.checks import check_tables
from pullback.ops.embedding.host_tensor import HostTensor
from pullback.ops.embedding.linearised import index_dtype
from pullback.runtime._torch_compat import accumulator_of
from pullback.runtime.dispatch import Choice
from pullback.runtime.uploads import Uploads, upload

CHECKS_KEPT = 8  # tables under fully_shard or a parametrization move between a few addresses
LOOKUP_VECTOR = 8  # the most elements that a thread of the lookup loads at once
OTHER_TENSORS = (
    "this lookup read other tensors than the module's tables, as under functional_call or a "
    "parametrization. That needs trainable tables with sparse gradients, and no optimizer of pullback's"
)

requires_grad, is_not_none = operator.attrgetter("requires_grad"), functools.partial(operator.is_not, None)
_dtype_of, _shape_of = map(operator.attrgetter, ("dtype", "shape"))

_table_sets: "weakref.WeakValueDictionary[int, TableSet]" = weakref.WeakValueDictionary()
_numbers = itertools.count(secrets.randbits(62))  # so that another process's handle stands for nothing here


class Memory(NamedTuple):
    """All that kernels assume about some tables."""

    device: torch.device  # the first one's. On another device, a table has another address.
    addresses: list[int]
    dtypes: list[torch.dtype]
    shapes: list[torch.Size]
    is_contiguous: bool
    types: list[type]  # which tell the tables in host memory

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
        [*map(type, tables)],
    )


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, set(dtypes))


class CheckedTables:
    """The addresses and dtypes of tables that passed their checks, and all that is cached for them.

    It holds no table, so one that is replaced is freed.
    """

    def __init__(self, schema: Schema, bounds_errors: BoundsErrors, cache: RowCache, tables: Sequence[Tensor]) -> None:
        check_tables(schema, tables)
        self.schema, self.bounds_errors, self.memory = schema, bounds_errors, memory_of(tables)
        self.device, self.dtype = self.memory.device, promoted(self.memory.dtypes)
        self.is_cpu, self.uploads = self.device.type == "cpu", Uploads()
        self.cache = cache if HostTensor in self.memory.types else None
        self.choices: dict[object, Choice] = {}  # see `dispatch.py`
        # Tables that have only moved take the same plans. A string caches its hash.
        alignment = self.memory.alignment(LOOKUP_VECTOR)
        self._key = repr((schema, self.device, self.memory.dtypes, alignment, self.cache is None))

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return self._key, ()

    def first_keys(self) -> Tensor:
        def build() -> Tensor:
            keys = self.schema.first_keys
            return upload(keys, self.device).to(index_dtype(keys[-1]))

        return self.uploads.get("first keys", self.device, build)


class TableOptimizer(Protocol):
    """What a lookup needs of `optim/_updater.py`."""

    in_backward: bool
    is_fully_sharded: bool
    on_saving: Callable[[], None]

    def detach(self) -> None: ...

    def is_hooked(self, tables: Sequence[Tensor]) -> bool: ...

    def has_users_hook(self, parameters: Sequence[Tensor]) -> bool: ...

    def receive(
        self, checked: CheckedTables, tables: Sequence[Tensor], lookup: LookupGradient, is_borrowed: bool
    ) -> None: ...


class TableSet:
    def __init__(
        self, schema: Schema, tables: Callable[[], list[Tensor]], is_shard: bool = False, cache_bytes: int = 0
    ) -> None:
        self.schema, self.is_shard, self.cache = schema, is_shard, RowCache(cache_bytes)
        self.tables = tables
        self.bounds_errors = BoundsErrors(schema)
        self.optimizer: TableOptimizer | None = None
        self.ddp: Callable[[], Any] = lambda: None  # the DistributedDataParallel that holds the tables, weakly
        self.ddp_size = 0  # its ranks, or 0. Compiled code reads this.
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # see `FusedLookup`
            self.anchor_node = accumulator_of(self.anchor)
        self._checked: collections.deque[CheckedTables] = collections.deque(maxlen=CHECKS_KEPT)
        self._latest: CheckedTables | None = None

    def new_handle(self) -> Tensor:
        """A tensor, so that an operator can declare it mutated, and so that one compiled graph serves any tables."""
        number = next(_numbers)
        _table_sets[number] = self
        handle = torch.tensor(number, device="cpu")
        handle.table_set = self  # type: ignore[attr-defined]  # a backward may outlive its module
        return handle

    def before_saving(self) -> None:
        """A pending bounds error is raised before anything is saved."""
        self.bounds_errors.raise_reported(wait=True)
        if self.optimizer is not None:
            self.optimizer.on_saving()

    def checked(self, tables: Sequence[Tensor]) -> CheckedTables:
        """Call this before anything reads or writes the tables."""
        memory, checked = memory_of(tables), self._latest
        if checked is None or checked.memory != memory:
            checked = next((own for own in tuple(self._checked) if own.memory == memory), None)
            if checked is None:
                self._checked.append(checked := CheckedTables(self.schema, self.bounds_errors, self.cache, tables))
            self._latest = checked
        return checked

    def last_checked(self, tables: Sequence[Tensor]) -> CheckedTables:
        """For work that touches no table, and only needs the same backend and device."""
        first, checked = tables[0], self._latest
        if checked is not None and checked.device == first.device and checked.memory.dtypes[0] == first.dtype:
            return checked
        return self.checked(tables)


def table_set_of(handle: Tensor) -> TableSet:
    if (table_set := _table_sets.get(int(handle))) is None:
        raise RuntimeError(
            "a program that was exported or traced from EmbeddingTables needs that module in its process"
        )
    return table_set


def all_table_sets() -> list[TableSet]:
    return list(_table_sets.values())
