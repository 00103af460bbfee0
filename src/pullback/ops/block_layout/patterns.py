"""The parts of the usual patterns, as bool arrays of n by n blocks."""

import random
from collections.abc import Iterable

import numpy as np

from pullback.ops.block_layout.structure import Array


def band(n: int, reach: int) -> Array:
    """The blocks at most `reach` from the diagonal."""
    near: Array = np.tri(n, k=reach, dtype=bool) & ~np.tri(n, k=-reach - 1, dtype=bool)
    return near


def windows(numbers: Array, causal: bool) -> Array:
    """The blocks whose row and column have the same window number."""
    same: Array = numbers[:, None] == numbers
    return np.tril(same) if causal else same


def add_global(blocks: Array, groups: Iterable[tuple[int, int]], with_rows: bool, causal: bool = False) -> None:
    """Fill each `[start, end)` of columns: in every row or, if `causal`, in the rows from its start on."""
    for start, end in groups:
        blocks[start if causal else 0 :, start:end] = True
        if with_rows:
            blocks[start:end] = True


def summary_groups(n: int, window: int, summaries: int, pattern: int) -> list[tuple[int, int]]:
    """Each window's `summaries` global columns. Pattern 0 has them last, 1 before those, and so on."""
    offset = window - (1 + pattern) * summaries
    # With fewer than `summaries` blocks the start is negative and counts from the end, as DeepSpeed's layouts have it.
    starts = [min(first + offset, n - summaries) for first in range(0, n, window)]
    return [(start, start + summaries) for start in starts]


def fixed(n: int, window: int, summaries: int, pattern: int, causal: bool) -> Array:
    """Windows, and the global columns of each."""
    blocks = windows(np.arange(n) // window, causal)
    add_global(blocks, summary_groups(n, window, summaries, pattern), with_rows=False, causal=causal)
    return blocks


def random_blocks(n: int, count: int, causal: bool, generator: np.random.Generator | None) -> Array:
    """`count` blocks in each row, or all that it has. With no `generator`, Python's global one draws them."""
    blocks = np.zeros((n, n), dtype=bool)
    for row in range(n if count else 0):
        choices = row + 1 if causal else n
        if generator is None:
            blocks[row, random.sample(range(choices), min(count, choices))] = True
        else:
            blocks[row, generator.choice(choices, min(count, choices), replace=False)] = True
    return blocks
