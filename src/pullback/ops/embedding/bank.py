"""All that the operators know of one set of tables. An operator's schema cannot carry it, so a handle stands for it."""

import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.call import Pullback, Schema
from pullback.ops.embedding.faults import Faults
from pullback.ops.embedding.terms import index_dtype
from pullback.runtime.arguments import check_float_dtype
from pullback.runtime.uploads import Uploads, upload

_banks: "weakref.WeakValueDictionary[int, Bank]" = weakref.WeakValueDictionary()
_numbers = itertools.count(secrets.randbits(62))  # so that another process's handle stands for nothing here


class Receiver(Protocol):
    in_backward: bool
    is_fully_sharded: bool
    on_saving: Callable[[], None]

    def is_hooked(self) -> bool: ...

    def receive(self, pullback: Pullback, is_borrowed: bool) -> None: ...


class Bank:
    def __init__(self, schema: Schema, tables: Callable[[], list[Tensor]]) -> None:
        self.schema = schema
        self.tables = tables
        self.faults = Faults(schema)
        self.uploads = Uploads()
        self.optimizer: Receiver | None = None
        self.ddp: Callable[[], Any] = lambda: None  # the DistributedDataParallel that holds the tables, weakly
        self.ddp_size = 0  # its ranks, or 0. Compiled code reads this.
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)  # see `_FusedLookup`
        self._fingerprint: object = None  # of the tables that last passed `check`
        self.checked = ""  # the same as a key; a string remembers its hash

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

    def first_keys(self, device: torch.device) -> Tensor:
        keys = self.schema.first_keys
        return self.uploads.get("first keys", device, lambda: upload(keys, device).to(index_dtype(keys[-1])))

    def check(self, tables: Sequence[Tensor]) -> None:
        """Kernels reach the tables by address, and a user may have put anything in a parameter's place."""
        if (current := _fingerprint(tables)) == self._fingerprint:
            return
        first = tables[0]
        for name, table, *shape in zip(self.schema.names, tables, self.schema.rows, self.schema.widths, strict=True):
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
        spans = sorted((x.data_ptr(), x.nbytes, name) for name, x in zip(self.schema.names, tables, strict=True))
        for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
            if next_start < start + size and not first.is_meta:
                raise ValueError(
                    f"tables {name!r} and {other!r} share memory. To share a table, name it twice in features"
                )
        self._fingerprint, self.checked = current, repr(current)


def _fingerprint(tensors: Sequence[Tensor]) -> object:
    return [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()) for tensor in tensors]


def bank_of(handle: Tensor) -> Bank:
    if (bank := _banks.get(int(handle))) is None:
        raise RuntimeError(
            "a program that was exported or traced from EmbeddingTables needs that module in its process"
        )
    return bank


def all_banks() -> list[Bank]:
    return list(_banks.values())
