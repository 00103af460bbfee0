"""The parts of the usual patterns of n by n blocks, as each block's `row * n + column`, so that memory follows them."""

import random
from collections.abc import Iterable

import numpy as np

from pullback.ops.block_layout.structure import Array


def union(parts: Iterable[Array]) -> Array:
    """Ascending. The stable sort merges the runs that are in order already."""
    places = np.sort(np.concatenate([np.zeros(0, np.int64), *parts]), kind="stable")
    distinct: Array = places[np.diff(places, prepend=-1) > 0]
    return distinct


def lower_triangle(places: Array, n: int) -> Array:
    lower: Array = places[places % n <= places // n]
    return lower


def _spans(starts: Array, ends: Array) -> Array:
    """In each row, the columns from its start to before its end."""
    counts, n = ends - starts, len(starts)
    places: Array = np.arange(counts.sum()) + np.repeat(np.arange(n) * n + starts - (counts.cumsum() - counts), counts)
    return places


def band(n: int, reach: int) -> Array:
    """The blocks at most `reach` from the diagonal."""
    rows, reach = np.arange(n), min(reach, n)
    return _spans(np.maximum(rows - reach, 0), np.minimum(rows + reach + 1, n))


def windows(numbers: Array, causal: bool) -> Array:
    """The blocks whose row and column have the same window number. The numbers ascend."""
    ends = np.arange(len(numbers)) + 1 if causal else numbers.searchsorted(numbers, "right")
    return _spans(numbers.searchsorted(numbers), ends)


def global_blocks(n: int, groups: Iterable[tuple[int, int]], with_rows: bool, causal: bool = False) -> Array:
    """Each `[start, end)` of columns: in every row or, if `causal`, in the rows from its start on."""
    line, parts = np.arange(n), []
    for start, end in groups:
        parts.append(np.add.outer(line[start if causal else 0 :] * n, line[start:end]).ravel())
        if with_rows:
            parts.append(np.add.outer(line[start:end] * n, line).ravel())
    return union(parts)


def summary_groups(n: int, window: int, summaries: int, pattern: int) -> list[tuple[int, int]]:
    """Each window's `summaries` global columns. Pattern 0 has them last, 1 before those, and so on."""
    offset = window - (1 + pattern) * summaries
    # With fewer than `summaries` blocks the start is negative and counts from the end, as DeepSpeed's layouts have it.
    starts = [min(first + offset, n - summaries) for first in range(0, n, window)]
    return [(start, start + summaries) for start in starts]


def fixed(n: int, window: int, summaries: int, pattern: int, causal: bool) -> Array:
    """Windows, and the global columns of each."""
    columns = global_blocks(n, summary_groups(n, window, summaries, pattern), with_rows=False, causal=causal)
    return union([windows(np.arange(n) // min(window, n), causal), columns])


def random_blocks(n: int, count: int, causal: bool, generator: np.random.Generator | None) -> Array:
    """`count` blocks in each row, or all that it has. With no `generator`, Python's global one draws them."""

    def draw(choices: int) -> Array:
        if generator is None:
            return np.array(random.sample(range(choices), min(count, choices)))
        return generator.choice(choices, min(count, choices), replace=False)

    return union(row * n + draw(row + 1 if causal else n) for row in range(n if count else 0))
