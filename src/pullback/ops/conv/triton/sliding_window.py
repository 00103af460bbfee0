"""What one thread of `sliding.py` reads, keeps and writes. It is worked out here, and compiled in.

The *source* is what the window slides over, and the *target* what it writes: the input and the output in fprop, and
the other way round in the backward. A thread has a *patch* of the last two spatial axes, and moves along the first.
At each step some source rows arrive, and add to a *ring* of target rows, of which the oldest are then whole.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.ops.conv.geometry import NO_AXIS, Axis, RowBlock, row_block


class Sums(NamedTuple):
    """Sum `n` has the products `first[left[i]] * second[right[i]]`, for `i` from `starts[n]` to `starts[n + 1]`."""

    starts: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]

    @staticmethod
    def of(terms: Sequence[tuple[int, int, int]], count: int) -> "Sums":
        """Each term is (its sum, left, right)."""
        sums, left, right = zip(*sorted(terms), strict=True)
        return Sums(tuple(itertools.accumulate(map(sums.count, range(count)), initial=0)), left, right)


class Side(NamedTuple):
    """Of the source or the target."""

    rows: int  # for each step
    height: int  # from one patch to the next
    width: int
    ys: tuple[int, ...]  # of a patch's pixels, from its corner
    xs: tuple[int, ...]


class Window(NamedTuple):
    source: Side
    target: Side
    ring: int  # in rows
    first_row: int  # of the ring, at step 0
    of_targets: Sums  # weights by sources
    of_taps: Sums  # targets by sources
    own_sources: tuple[int, ...]  # those that no other patch counts as its own


def _pairs(block: RowBlock) -> list[tuple[int, int, int]]:
    """Each (tap, own row, other row) that meet."""
    places = itertools.product(range(block.kernel_size), range(block.rows))
    return [(*place, block.loaded[read]) for place, read in zip(places, block.reads, strict=True) if read >= 0]


def window_of(axes: tuple[Axis, ...], width: int, is_backward: bool) -> Window:
    """`width` is of a patch, in pixels of the output."""
    along, across = axes[0], (NO_AXIS, NO_AXIS, *axes[1:])[-2:]
    rows = row_block(along, 1, of_input=not is_backward)  # the source's are its own
    blocks = [
        row_block(axis, count * (axis.stride if is_backward else 1), is_backward)
        for axis, count in zip(across, (1, width), strict=True)
    ]
    # The bias's gradient also needs outputs that read only padding.
    own = [*itertools.product(*(range(block.advance) for block in blocks))] * is_backward
    sources = sorted({*itertools.product(*(block.loaded for block in blocks)), *own})
    targets = [*itertools.product(*(range(block.rows) for block in blocks))]
    ring = max(rows.loaded[-1] + 1 - rows.loaded[0], rows.advance)

    terms = []
    for (tap, source_row, row), (tap_y, y, source_y), (tap_x, x, source_x) in itertools.product(
        *map(_pairs, (rows, *blocks))
    ):
        terms.append(
            (
                (row - rows.loaded[0]) * len(targets) + targets.index((y, x)),
                (tap * across[0].kernel_size + tap_y) * across[1].kernel_size + tap_x,
                source_row * len(sources) + sources.index((source_y, source_x)),
            )
        )
    return Window(
        Side(rows.rows, blocks[0].advance, blocks[1].advance, *zip(*sources, strict=True)),
        Side(rows.advance, blocks[0].rows, blocks[1].rows, *zip(*targets, strict=True)),
        ring,
        rows.loaded[0],
        Sums.of(terms, ring * len(targets)),
        Sums.of([(tap, target, source) for target, tap, source in terms], math.prod(own.kernel_size for own in axes)),
        tuple(map(sources.index, own)),
    )
