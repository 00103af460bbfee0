"""Where each sequence lies in a KV cache.

A cache is `[rows, slots, Hkv, D]`. A sequence has one row, or in a paged cache several, which are then its pages.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pullback.runtime.checks import as_integer, check_device, check_index_dtype, check_tensor
from pullback.runtime.sizes import ceil_div


class CacheLayout(NamedTuple):
    """Positions count from the start of a sequence's first row, left padding included."""

    rows: Tensor | None  # [B, pages]; or None, and sequence b has row b
    slots: int  # in a row
    starts: Tensor  # [B]; the first key's position
    filled: Tensor  # [B]; where new keys go
    ends: Tensor  # [B]; past the last key, new ones included
    length: int | None  # of every sequence, if the host knows that all start at 0 and have the same

    def positions(self, count: int) -> Tensor:
        """Of that many new tokens, `[B, count]`."""
        return self.filled[:, None] + torch.arange(count, device=self.filled.device)

    def places(self, count: int) -> tuple[Tensor, Tensor]:
        """Their rows and slots."""
        positions = self.positions(count)
        if self.rows is None:
            return torch.arange(positions.shape[0], device=positions.device)[:, None], positions
        return self.rows.gather(1, positions // self.slots), positions % self.slots

    def by_sequence(self, cache: Tensor) -> Tensor:
        """`[B, positions, Hkv, D]`. It is a copy if there are `rows`."""
        if self.rows is None:
            return cache[: self.starts.shape[0], : self.length]
        return cache[:, : self.length][self.rows].flatten(1, 2)[:, : self.length]


class _Rule(NamedTuple):
    name: str
    values: Tensor
    wrong: Tensor  # which of them
    highest: int | str
    reason: str


def can_read(tensor: Tensor) -> bool:
    """Without waiting for a GPU or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def checked_layout(
    q: Tensor,
    cache: Tensor,
    new: int,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    rotated: tuple[int, int] | None,
) -> tuple[CacheLayout, Tensor | None]:
    """The layout, and whether any value that the host cannot read is out of bounds, or None. Those are clamped.

    `rotated` is how many tokens of a sequence are rotated, and the rotary tables' length.
    """
    batch, (count, slots) = q.shape[0], cache.shape[:2]
    rows_name, rows = _checked_rows(q, count, cache_batch_idx, block_table)
    capacity = slots * (1 if rows is None else rows.shape[1])
    if new > capacity:
        raise ValueError(f"k must have at most the {capacity} tokens that a sequence has room for, but has {new}")
    most, room = capacity - new, "to leave room in the cache for any new tokens"
    if rotated is not None and rotated[1] - rotated[0] < most:
        most, room = rotated[1] - rotated[0], "to leave rows of rotary_cos for the new tokens"

    rules: list[_Rule] = []
    length = None
    if isinstance(cache_seqlens, Tensor):
        filled = _checked_vector("cache_seqlens", cache_seqlens, q)
        rules.append(_Rule("cache_seqlens", filled, (filled < 0) | (filled > most), most, room))
    else:
        length = capacity if cache_seqlens is None else as_integer("cache_seqlens", cache_seqlens)
        if not 0 <= length <= most:
            raise ValueError(f"cache_seqlens must be 0 to {most}, {room}, but got {length}")
        filled, length = torch.full((batch,), length, device=q.device), length + new
    starts = torch.zeros_like(filled)
    if cache_leftpad is not None:
        starts = _checked_vector("cache_leftpad", cache_leftpad, q)
        rules.append(
            _Rule("cache_leftpad", starts, (starts < 0) | (starts > filled), "cache_seqlens", "which includes it")
        )
    if rows is not None:
        outside = (rows < 0) | (rows >= count)
        if block_table is not None:  # the entries past a sequence's end may hold anything
            outside &= torch.arange(rows.shape[1], device=q.device) * slots < (filled + new)[:, None]
        rules.append(_Rule(rows_name, rows, outside, count - 1, "a row of k_cache"))
        rows = rows.clamp(0, count - 1)[:, : None if length is None else max(ceil_div(length, slots), 1)]

    is_wrong = _enforced(rules)
    filled, length = filled.clamp(0, capacity - new), length if cache_leftpad is None else None
    return CacheLayout(rows, slots, starts.clamp(min=0).minimum(filled), filled, filled + new, length), is_wrong


def _enforced(rules: list[_Rule]) -> Tensor | None:
    unread = []
    for name, values, wrong, highest, reason in rules:
        if not can_read(wrong):
            unread.append(wrong.flatten())
        elif wrong.any():
            raise ValueError(f"{name} must be 0 to {highest}, {reason}, but holds {int(values[wrong][0])}")
    return torch.cat(unread).any() if unread else None


def _checked_rows(
    q: Tensor, count: int, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> tuple[str, Tensor | None]:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with a block_table, whose rows are the sequences")
        rows = _checked_indices("block_table", block_table, q)
        if rows.ndim != 2 or rows.shape[0] != q.shape[0] or rows.shape[1] == 0:
            raise ValueError(f"block_table must be [{q.shape[0]}, pages], but got shape {list(rows.shape)}")
        return "block_table", rows
    if cache_batch_idx is not None:
        return "cache_batch_idx", _checked_vector("cache_batch_idx", cache_batch_idx, q)[:, None]
    if count < q.shape[0]:
        raise ValueError(f"k_cache must have a row for each of q's {q.shape[0]} sequences, but has {count}")
    return "", None


def _checked_vector(name: str, values: Tensor, q: Tensor) -> Tensor:
    values = _checked_indices(name, values, q)
    if values.shape != q.shape[:1]:
        raise ValueError(f"{name} must be [{q.shape[0]}], an entry for each sequence, but got {list(values.shape)}")
    return values


def _checked_indices(name: str, values: Tensor, q: Tensor) -> Tensor:
    check_tensor(name, values)
    check_index_dtype(name, values.dtype)
    check_device(name, values.device, "q's", q.device)
    return values.long()
