"""`RowCache`: when the rows of one module's host tables are on the GPU, and in what order their users run.

A row lives in one place at a time, with its optimizer's state: in a slot of the cache, or at home. Each kernel asks
where as it runs (see `triton/cache.py`). So a fetch changes only the speed: a row with no slot is used at home.

Fetches, lookups and updates take turns, in the order of their calls, on whatever streams. A prefetch therefore overlaps
with the dense layers, and never with a kernel that uses rows.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.host_tensor import HostTensor
from pullback.runtime._torch_compat import alias_as
from pullback.runtime.plan import unrecorded
from pullback.runtime.sizes import round_up
from pullback.runtime.trees import leaves
from pullback.runtime.uploads import is_capturing

MAX_SLOTS = 2**30
BOOKKEEPING_BYTES = 13  # of a slot: its row's key, its last use, and whether it is dirty
SLOT_NUMBER_BYTES = 4  # for each row of a host table
SECTOR = 32  # bytes; also the widest alignment that kernels assume
PREFETCHES_REMEMBERED = 4


class CacheStats(NamedTuple):
    """Totals since the module was made."""

    ids: int = 0  # of host tables, that lookups and prefetches asked for
    hits: int = 0  # of those, the ones whose row was on the GPU already
    rows_fetched: int = 0
    rows_written_back: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.ids, 1)


class Slots(Protocol):
    """A backend's buffers on the GPU."""

    count: int

    def write_back(self) -> None: ...

    def counts(self) -> Sequence[int]: ...


def pitches(row_bytes: Iterable[Sequence[int]]) -> list[int]:
    """A slot's bytes for the weights and for each state, given those of each table's rows. Any row fits any slot."""
    tables = list(row_bytes)
    widest = (max(own[array] for own in tables if array < len(own)) for array in range(max(map(len, tables))))
    return [own if own <= 4 else round_up(own, SECTOR) for own in widest]


def slot_bytes(row_bytes: Iterable[Sequence[int]]) -> int:
    return sum(pitches(row_bytes)) + BOOKKEEPING_BYTES


def slots_within(cache_bytes: int, row_bytes: Sequence[Sequence[int]]) -> int:
    """Raises if there is a budget, and it holds none."""
    slot = slot_bytes(row_bytes)
    if 0 < cache_bytes < slot:
        held = "the widest host table's row" + " with its optimizer's state" * (max(map(len, row_bytes)) > 1)
        raise ValueError(f"cache_bytes must be 0, or at least {slot} to hold {held}, but got {cache_bytes}")
    return cache_bytes // slot


def row_bytes_of(arrays: Sequence[Tensor]) -> list[int]:
    return [own.shape[1:].numel() * own.itemsize for own in arrays]


class RowCache:
    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self.slots: Any = None
        self.next_address = 0  # of the next batch's ids, if those that come are a copy
        self._lock = threading.RLock()
        self._device = torch.device("cpu")
        self._stream: Any = None  # of the last turn
        self._side_stream: Any = None
        self._tables_key: object = None
        self._states_key, self._most_ids = "", 0
        self._arrays: list[list[Tensor]] = []  # each host table's weights and states; empty for the others
        self._may_grow, self._is_empty, self._past = False, True, CacheStats()
        self._prefetched: collections.deque[tuple[int, int]] = collections.deque(maxlen=PREFETCHES_REMEMBERED)

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            if is_capturing(device):
                raise RuntimeError('a CUDA graph cannot capture tables with location="host"; capture the other layers')
            if device.type == "cuda":
                last, self._stream = self._stream, torch.cuda.current_stream(device)
                if last is not None and last != self._stream:
                    self._stream.wait_stream(last)
            yield

    @contextlib.contextmanager
    def side_turn(self, used: Any) -> Iterator[None]:
        """Within a turn: one on the cache's own stream. `used` holds the tensors that must not be reused meanwhile."""
        if self._device.type != "cuda":
            yield
            return
        if self._side_stream is None or self._side_stream.device != self._device:
            self._side_stream = torch.cuda.Stream(self._device)
        for tensor in leaves(used):
            if isinstance(tensor, Tensor):
                tensor.record_stream(self._side_stream)
        with torch.cuda.stream(self._side_stream), self.turn(self._device):
            yield

    def reserve(
        self,
        new_slots: Callable[[list[list[Tensor]], int], Slots],
        tables_key: object,
        tables: Sequence[Tensor],
        ids: int = 0,
        states: Sequence[Sequence[Tensor] | None] | None = None,
        states_key: str = "",
    ) -> bool:
        """Within a turn: have slots for these tables, and for `states` if given. Returns whether they are new.

        Without a budget there are as many as the ids need.
        """
        is_same = self._tables_key is tables_key and (states is None or states_key == self._states_key)
        if is_same and not (self._may_grow and ids > self.slots.count):
            return False
        arrays = self._arrays
        if not is_same:
            pairs = zip(tables, states or [None] * len(tables), strict=True)
            held = [[table, *(own or ())] if isinstance(table, HostTensor) else [] for table, own in pairs]
            for memory in (own.memory for own in leaves(held)):
                if memory.cache is not None:  # perhaps another module's
                    memory.cache.release()
                memory.cache = self
            arrays = [[alias_as(Tensor, array) for array in own] for own in held]
        states_key = self._states_key if is_same else states_key
        self.release()
        self._most_ids = max(self._most_ids, ids)
        rows = min(max(sum(len(own[0]) for own in arrays if own), 1), MAX_SLOTS)
        count = slots_within(self.cache_bytes, [*map(row_bytes_of, arrays)]) or self._most_ids * 5 // 4 + 1
        with torch.inference_mode(False):
            self.slots = new_slots(arrays, min(count, rows))
        self._tables_key, self._states_key = tables_key, states_key
        self._arrays, self._device = arrays, tables[0].device
        self._may_grow = not self.cache_bytes and count < rows
        return True

    def batches_to_keep(self, ids: Tensor, is_prefetch: bool) -> int | None:
        """Before a fetch: how many earlier ones have rows that are still to be used. None if this one was prefetched.

        A batch is known by its address alone. Mistaking one costs only time.
        """
        self._is_empty, mark, self.next_address = False, (self.next_address or ids.data_ptr(), ids.numel()), 0
        if is_prefetch:
            self._prefetched.append(mark)
            return len(self._prefetched)
        if mark not in self._prefetched:
            return 0
        while self._prefetched.popleft() != mark:
            pass
        return None

    def flush(self) -> None:
        """Send every row home."""
        with self.turn(self._device), unrecorded():
            if not self._is_empty:
                self.slots.write_back()
                self._is_empty = True
                self._prefetched.clear()

    def release(self) -> None:
        """Flush, and free the GPU's memory."""
        with self._lock:
            self.flush()
            self._past = self.stats()  # which waits for the GPU
            self.slots, self._tables_key, self._states_key, self._arrays = None, None, "", []

    def stats(self) -> CacheStats:
        with self.turn(self._device):
            counts = self.slots.counts() if self.slots is not None else CacheStats()
            return CacheStats._make(map(sum, zip(self._past, counts, strict=True)))
