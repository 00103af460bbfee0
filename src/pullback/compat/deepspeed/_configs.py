"""`SparsityConfig` and its subclasses.

Each `set_*` method adds one part of a pattern to head `h`, under the name by which subclasses call or override it.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pullback.ops.block_layout import patterns
from pullback.ops.block_layout.checks import counted
from pullback.ops.block_layout.structure import Array
from pullback.runtime.checks import as_flag, as_integer

Groups = list[tuple[int, int]]


class SparsityConfig:
    """The base of the patterns. A subclass defines `make_layout`."""

    def __init__(self, num_heads: int, block: int = 16, different_layout_per_head: bool = False) -> None:
        self.num_heads = counted("num_heads", num_heads)
        self.block = counted("block", block)
        self.different_layout_per_head = _switch("different_layout_per_head", different_layout_per_head)
        self.num_layout_heads = self.num_heads if different_layout_per_head else 1

    def make_layout(self, seq_len: int) -> Tensor:
        """0 and 1 as int64, `[num_heads, seq_len / block, seq_len / block]`."""
        raise NotImplementedError(
            f"{type(self).__name__} has no pattern. Use a subclass that defines make_layout, like FixedSparsityConfig"
        )

    def setup_layout(self, seq_len: int) -> Tensor:
        """A layout of zeros."""
        n = whole_blocks("seq_len", seq_len, self.block)
        # Not on the default device: a model that is built on meta still needs its pattern.
        return torch.zeros(self.num_heads, n, n, dtype=torch.int64, device="cpu")

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        """Copy head 0 to the others, unless each has its own."""
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def _layout_from(self, seq_len: int, *parts: Callable[[int, Tensor], Tensor]) -> Tensor:
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            for add_part in parts:
                layout = add_part(head, layout)
        return self.check_and_propagate_first_head_layout(layout)


class DenseSparsityConfig(SparsityConfig):
    """Every block."""

    def make_layout(self, seq_len: int) -> Tensor:
        return self.setup_layout(seq_len).fill_(1)


class FixedSparsityConfig(SparsityConfig):
    """The Sparse Transformer's: windows of `num_local_blocks`, each with `num_global_blocks` global columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_local_blocks: int = 4,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
        num_different_global_patterns: int = 1,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_local_blocks = counted("num_local_blocks", num_local_blocks)
        self.num_global_blocks = counted("num_global_blocks", num_global_blocks)
        self.horizontal_global_attention = _switch("horizontal_global_attention", horizontal_global_attention)
        self.attention = _checked_direction(attention, self.horizontal_global_attention)
        self.num_different_global_patterns = counted("num_different_global_patterns", num_different_global_patterns)
        places, rest = divmod(num_local_blocks, num_global_blocks)
        if rest:
            raise ValueError(
                f"num_local_blocks must be a multiple of num_global_blocks, {num_global_blocks}, "
                f"but got {num_local_blocks}"
            )
        if num_different_global_patterns > 1 and not different_layout_per_head:
            raise ValueError(
                f"num_different_global_patterns={num_different_global_patterns} needs different_layout_per_head=True"
            )
        if num_different_global_patterns > places:
            raise ValueError(
                f"num_different_global_patterns must be at most num_local_blocks / num_global_blocks, {places}, "
                f"but got {num_different_global_patterns}"
            )

    def set_local_layout(self, h: int, layout: Tensor) -> Tensor:
        numbers = np.arange(layout.shape[1]) // self.num_local_blocks
        return _add(layout, h, patterns.windows(numbers, _is_causal(self.attention)))

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        pattern = h % self.num_different_global_patterns
        groups = patterns.summary_groups(layout.shape[1], self.num_local_blocks, self.num_global_blocks, pattern)
        return _add_global(layout, h, groups, self.horizontal_global_attention, _is_causal(self.attention))

    def make_layout(self, seq_len: int) -> Tensor:
        return self._layout_from(seq_len, self.set_local_layout, self.set_global_layout)


class VariableSparsityConfig(SparsityConfig):
    """Random blocks, windows of the listed sizes (the last repeats), and the listed global columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 0,
        local_window_blocks: Sequence[int] = [4],
        global_block_indices: Sequence[int] = [0],
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = counted("num_random_blocks", num_random_blocks, least=0)
        self.local_window_blocks = _integers("local_window_blocks", local_window_blocks)
        if min(self.local_window_blocks, default=0) < 1:
            raise ValueError(f"local_window_blocks must hold sizes of at least 1, but got {self.local_window_blocks}")
        self.global_block_indices = _integers("global_block_indices", global_block_indices)
        self.global_block_end_indices = _checked_ends(self.global_block_indices, global_block_end_indices)
        self.horizontal_global_attention = _switch("horizontal_global_attention", horizontal_global_attention)
        self.attention = _checked_direction(attention, self.horizontal_global_attention)

    def set_random_layout(self, h: int, layout: Tensor) -> Tensor:
        # DeepSpeed draws over the whole row even if unidirectional, and trained models depend on its draws.
        return _add_random(layout, h, self.num_random_blocks, causal=False)

    def set_local_layout(self, h: int, layout: Tensor) -> Tensor:
        n, sizes = layout.shape[1], self.local_window_blocks
        ends = np.cumsum([*sizes, *[sizes[-1]] * n])
        numbers = np.searchsorted(ends, np.arange(n), side="right")
        return _add(layout, h, patterns.windows(numbers, _is_causal(self.attention)))

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        groups = _listed_groups(layout.shape[1], self.global_block_indices, self.global_block_end_indices)
        return _add_global(layout, h, groups, self.horizontal_global_attention, _is_causal(self.attention))

    def make_layout(self, seq_len: int) -> Tensor:
        return self._layout_from(seq_len, self.set_random_layout, self.set_local_layout, self.set_global_layout)


class BigBirdSparsityConfig(SparsityConfig):
    """Random blocks, a band, and the first `num_global_blocks` rows and columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 1,
        num_sliding_window_blocks: int = 3,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = counted("num_random_blocks", num_random_blocks, least=0)
        self.num_sliding_window_blocks = counted("num_sliding_window_blocks", num_sliding_window_blocks, least=0)
        self.num_global_blocks = counted("num_global_blocks", num_global_blocks, least=0)
        self.attention = _checked_direction(attention)

    def set_random_layout(self, h: int, layout: Tensor) -> Tensor:
        return _add_random(layout, h, self.num_random_blocks, _is_causal(self.attention))

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        return _add(layout, h, _band(layout, self.num_sliding_window_blocks))

    def set_global_layout_itc(self, h: int, layout: Tensor) -> Tensor:
        _check_fits("num_global_blocks", self.num_global_blocks, layout)
        return _add_crosses(layout, h, [(0, self.num_global_blocks)], _is_causal(self.attention))

    def make_layout(self, seq_len: int) -> Tensor:
        parts = self.set_random_layout, self.set_sliding_window_layout, self.set_global_layout_itc
        return self._layout_from(seq_len, *parts)


class BSLongformerSparsityConfig(SparsityConfig):
    """A band, and the listed global rows and columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_sliding_window_blocks: int = 3,
        global_block_indices: Sequence[int] = [0],
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_sliding_window_blocks = counted("num_sliding_window_blocks", num_sliding_window_blocks, least=0)
        self.global_block_indices = _integers("global_block_indices", global_block_indices)
        self.global_block_end_indices = _checked_ends(self.global_block_indices, global_block_end_indices)
        self.attention = _checked_direction(attention)

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        return _add(layout, h, _band(layout, self.num_sliding_window_blocks))

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        groups = _listed_groups(layout.shape[1], self.global_block_indices, self.global_block_end_indices)
        return _add_crosses(layout, h, groups, _is_causal(self.attention))

    def make_layout(self, seq_len: int) -> Tensor:
        return self._layout_from(seq_len, self.set_sliding_window_layout, self.set_global_layout)


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """A band, or its lower half."""

    def __init__(
        self, num_heads: int, block: int = 16, num_sliding_window_blocks: int = 3, attention: str = "unidirectional"
    ) -> None:
        super().__init__(num_heads, block)
        self.num_sliding_window_blocks = counted("num_sliding_window_blocks", num_sliding_window_blocks, least=0)
        self.attention = _checked_direction(attention)

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        band = _band(layout, self.num_sliding_window_blocks)
        return _add(layout, h, patterns.lower_triangle(band, layout.shape[1]) if _is_causal(self.attention) else band)

    def make_layout(self, seq_len: int) -> Tensor:
        return self._layout_from(seq_len, self.set_sliding_window_layout)


def whole_blocks(name: str, length: int, block: int) -> int:
    if counted(name, length) % block != 0:
        raise ValueError(f"{name} must be a multiple of block, {block}, but got {length}")
    return length // block


def _switch(name: str, value: object) -> bool:
    """DeepSpeed takes anything for a bool. 0, 1 and None mean what they seem to, but "false" would not."""
    return bool(value) if value is None or (type(value) is int and value in (0, 1)) else as_flag(name, value)


def _is_causal(attention: str) -> bool:
    return attention == "unidirectional"


def _checked_direction(attention: str, horizontal: bool = False) -> str:
    if attention not in ("unidirectional", "bidirectional"):
        raise NotImplementedError(f"attention must be 'unidirectional' or 'bidirectional', but got {attention!r}")
    if horizontal and _is_causal(attention):
        raise ValueError("horizontal_global_attention=True needs attention='bidirectional'")
    return attention


def _integers(name: str, values: Sequence[int]) -> list[int]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of ints, but got {values!r}")
    listed = values.tolist() if isinstance(values, Tensor) else values
    return [as_integer(f"each of {name}", value) for value in listed]


def _checked_ends(starts: list[int], given: Sequence[int] | None) -> list[int] | None:
    if given is None:
        return None
    ends = _integers("global_block_end_indices", given)
    if len(ends) != len(starts) or any(end <= start for start, end in zip(starts, ends, strict=True)):
        raise ValueError(
            f"global_block_end_indices must hold a larger number for each of global_block_indices, {starts}, "
            f"but got {ends}"
        )
    return ends


def _check_fits(name: str, count: int, layout: Tensor) -> None:
    if count > layout.shape[1]:
        raise ValueError(f"{name} must be at most the {layout.shape[1]} blocks of the sequence, but got {count}")


def _listed_groups(n: int, starts: list[int], ends: list[int] | None) -> Groups:
    if ends is not None:
        return list(zip(starts, ends, strict=True))
    if min(starts, default=0) < -n:
        raise ValueError(f"each of global_block_indices must be at least {-n}, for {n} blocks, but got {starts}")
    return [(start % n, start % n + 1) for start in starts if start < n]


def _band(layout: Tensor, width: int) -> Array:
    _check_fits("num_sliding_window_blocks", width, layout)
    return patterns.band(layout.shape[1], width // 2)


def _add(layout: Tensor, head: int, places: Array) -> Tensor:
    rows, columns = torch.tensor(np.stack(np.divmod(places, layout.shape[1])), device=layout.device)
    layout[head, rows, columns] = 1
    return layout


def _add_random(layout: Tensor, head: int, count: int, causal: bool) -> Tensor:
    _check_fits("num_random_blocks", count, layout)
    return _add(layout, head, patterns.random_blocks(layout.shape[1], count, causal, generator=None))


def _add_global(layout: Tensor, head: int, groups: Groups, with_rows: bool, causal: bool = False) -> Tensor:
    return _add(layout, head, patterns.global_blocks(layout.shape[1], groups, with_rows, causal))


def _add_crosses(layout: Tensor, head: int, groups: Groups, causal: bool) -> Tensor:
    """Global rows and columns. As a pattern's last part, it also cuts the earlier ones to the lower triangle."""
    _add_global(layout, head, groups, with_rows=True)
    if causal:
        layout[head].tril_()
    return layout
