"""A layout as operators see it, and the look-up tables that are built from it.

Operators take a layout as a *handle*, one CPU tensor that says everything about it:

    [heads, block rows, block columns, block size, the flat place of each stored block...]

So a compiler can pass it along and a backward can save it. Tables last as long as some handle with those contents.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pullback.runtime.plan import opaque
from pullback.runtime.uploads import Uploads

HEADER = 4
TABLES_KEPT = 256  # three kernels' schedules, on the host and a GPU, for each 16 of a last block's lengths and more
CPU = torch.device("cpu")

Array = NDArray[Any]
Tables = TypeVar("Tables", bound=tuple[Any, ...])


class Places(NamedTuple):
    """Of each stored block."""

    head: Any
    row: Any
    column: Any


class Structure:
    def __init__(self, numbers: Array, digest: bytes) -> None:
        self.digest = digest
        self.heads: int
        self.rows: int
        self.columns: int
        self.block: int
        self.heads, self.rows, self.columns, self.block = numbers[:HEADER].tolist()
        self.count = len(numbers) - HEADER
        self.places = Places(*np.unravel_index(numbers[HEADER:], (self.heads, self.rows, self.columns)))
        self._uploads = Uploads(TABLES_KEPT)

    def tables(self, device: torch.device, build: Callable[..., Tables], *settings: Hashable) -> Tables:
        """`build(self, *settings)`, a named tuple, with its arrays as tensors on `device`."""
        tables: Tables = opaque(Structure._tables, self, device, build, *settings)
        return tables

    def _tables(self, device: torch.device, build: Callable[..., Tables], *settings: Hashable) -> Tables:
        def make() -> Tables:
            source = build(self, *settings) if device == CPU else self.tables(CPU, build, *settings)
            with torch.inference_mode(False):  # what validation built must serve training too
                return type(source)(*(_moved(field, device) for field in source))

        return self._uploads.get((build, settings), device, make)

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return self.digest, ()


def _moved(field: object, device: torch.device) -> Any:
    if isinstance(field, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(field))
    if not isinstance(field, Tensor):
        return field
    return (field.pin_memory() if device.type == "cuda" else field).to(device, non_blocking=True)


def places_of(structure: Structure) -> Places:
    return structure.places


def make_handle(shape: Sequence[int], block: int, places: Array) -> Tensor:
    """`shape` is in blocks."""
    with torch.inference_mode(False):
        return torch.tensor(np.concatenate(([*shape, block], places)), dtype=torch.int64, device=CPU)


_by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Structure] = weakref.WeakKeyDictionary()
_by_contents: weakref.WeakValueDictionary[bytes, Structure] = weakref.WeakValueDictionary()


def structure_of(handle: Tensor) -> Structure:
    storage = handle.untyped_storage()
    if (structure := _by_storage.get(storage)) is None:
        numbers = handle.cpu().numpy()
        digest = hashlib.blake2b(numbers.data).digest()
        structure = _by_storage[storage] = _by_contents[digest] = _by_contents.get(digest) or Structure(numbers, digest)
    return structure
