"""All that the operators know of one set of tables. An operator's schema cannot carry it, so a handle stands for it."""

import collections
import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.call import Pullback, Schema
from pullback.ops.embedding.faults import Faults
from pullback.ops.embedding.snapshot import Snapshot, memory_of
from pullback.runtime._torch_compat import accumulator_of

SNAPSHOTS_KEPT = 8  # tables under fully_shard or a parametrization move between a few addresses

_banks: "weakref.WeakValueDictionary[int, Bank]" = weakref.WeakValueDictionary()
_numbers = itertools.count(secrets.randbits(62))  # so that another process's handle stands for nothing here


class Receiver(Protocol):
    in_backward: bool
    is_fully_sharded: bool
    on_saving: Callable[[], None]

    def is_hooked(self, tables: Sequence[Tensor]) -> bool: ...

    def receive(self, snapshot: Snapshot, tables: Sequence[Tensor], pullback: Pullback, is_borrowed: bool) -> None: ...


class Bank:
    def __init__(self, schema: Schema, tables: Callable[[], list[Tensor]]) -> None:
        self.schema = schema
        self.tables = tables
        self.faults = Faults(schema)
        self.optimizer: Receiver | None = None
        self.ddp: Callable[[], Any] = lambda: None  # the DistributedDataParallel that holds the tables, weakly
        self.ddp_size = 0  # its ranks, or 0. Compiled code reads this.
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # see `_FusedLookup`
            self.anchor_node = accumulator_of(self.anchor)
        self._snapshots: collections.deque[Snapshot] = collections.deque(maxlen=SNAPSHOTS_KEPT)
        self._latest: Snapshot | None = None

    def new_handle(self) -> Tensor:
        """A tensor, so that an operator can declare it mutated, and so that one compiled graph serves any bank."""
        number = next(_numbers)
        _banks[number] = self
        handle = torch.tensor(number, device="cpu")
        handle.bank = self  # type: ignore[attr-defined]  # a backward may outlive its module
        return handle

    def before_saving(self) -> None:
        """What is saved must not rest on a fault that has yet to be raised."""
        self.faults.announce(wait=True)
        if self.optimizer is not None:
            self.optimizer.on_saving()

    def checked(self, tables: Sequence[Tensor]) -> Snapshot:
        """Before anything reads or writes the tables."""
        memory, snapshot = memory_of(tables), self._latest
        if snapshot is None or snapshot.memory != memory:
            snapshot = next((own for own in tuple(self._snapshots) if own.memory == memory), None)
            if snapshot is None:
                self._snapshots.append(snapshot := Snapshot(self.schema, self.faults, tables))
            self._latest = snapshot
        return snapshot

    def last_checked(self, tables: Sequence[Tensor]) -> Snapshot:
        """For work that touches no table, and only has to take the same path on the same device."""
        first, snapshot = tables[0], self._latest
        if snapshot is not None and snapshot.device == first.device and snapshot.memory.dtypes[0] == first.dtype:
            return snapshot
        return self.checked(tables)


def bank_of(handle: Tensor) -> Bank:
    if (bank := _banks.get(int(handle))) is None:
        raise RuntimeError(
            "a program that was exported or traced from EmbeddingTables needs that module in its process"
        )
    return bank


def all_banks() -> list[Bank]:
    return list(_banks.values())
