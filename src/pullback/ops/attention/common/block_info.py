"""Which tiles a program visits, and what each of them has to check.

The band bounds a range of tiles. The padding after the last key that is kept shortens it, and the masks' lists take
the empty tiles out of it. A tile then pays only for what reaches it:

    on the band   a side of the band crosses it
    partial       a mask hides some of it
    on the edge   it lies past the first key that a key-only mask or bias touches, or past the end of the keys

Every walk takes at least one step, and says so: given a path around a loop, ptxas serialises the products in it.
A step that was not needed finds its whole tile hidden.

Under a layout the walks come ready made (see `sparse/walks.py`), and a loop counts the elements that it has passed. A
tile may then be several runs of rows, each with a start of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.matrices import row_pointers, rows_from, unravel
from pullback.ops.attention.common.block_mask import listed, rank_of
from pullback.ops.attention.common.head_tiles import load_rows
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.seqlen_info import Extent, keys_before, position_of
from pullback.ops.block_layout.schedule_device import (
    FIRST_ENTRY,
    STEPS,
    entries_of_step,
    field_of,
    last_of,
    own_work_tile,
    run_length,
    start_of,
    stationary_starts,
    tile_of,
)


class Reach(NamedTuple):
    """Along the axis that a program walks."""

    start: tl.tensor
    end: tl.tensor
    clear_start: tl.tensor  # between these two, the band keeps everything
    clear_end: tl.tensor
    edge_key: tl.tensor


class Steps(NamedTuple):
    """A loop's range, which goes up by the size of a tile."""

    start: tl.tensor
    end: tl.tensor
    listed_end: tl.tensor  # in tiles
    first_entry: tl.tensor  # under a layout


class Step(NamedTuple):
    starts: tl.tuple  # of the walked tile's runs
    entries: tl.tuple  # under a layout
    on_band: tl.tensor
    is_partial: tl.tensor


class Place(NamedTuple):
    """Where a tile of scores lies."""

    matrix: tl.tuple
    extent: Extent
    query: tl.tensor  # the first, or a vector with each row's
    key_starts: tl.tuple
    step: Step
    on_edge: tl.tensor


@triton.jit
def own_tiles(
    problem: Problem,
    sizes: tl.tuple,
    length: tl.tensor,
    interleaved: tl.tensor,
    TILE: tl.constexpr,
    MATRICES: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tuple:
    """This program's matrices, neighbours along the inner axis; the number of its tile or walk in each; and its split.

    Where the inner axis runs out, the last matrix repeats. Its stores repeat harmlessly; sums must leave it out.
    """
    tiles, number = tl.cdiv(length, TILE), tl.program_id(0)
    if problem.schedule is not None:
        work, matrix = own_work_tile(problem.schedule)
        tiles = problem.schedule.each
        number = matrix * tiles + work
    elif problem.right is not None or (BY_KEY and problem.kept_keys is not None):
        # Walks differ in length. The longest of several matrices start first, so that none is left to run alone.
        turn, section = unravel(number, (interleaved, tiles))
        number = (section * interleaved + turn[0]) * tiles + (turn[1] if BY_KEY else tiles - 1 - turn[1])
    digits, rest = unravel(number, (tiles, sizes[0], tl.cdiv(sizes[1], MATRICES)))
    tile, head, bundle = digits
    outer, split = unravel(rest, sizes[2:])
    indices = ()
    for m in tl.static_range(MATRICES):
        indices += ((head, tl.minimum(bundle * MATRICES + m, sizes[1] - 1)) + outer,)
    return indices, tile, split


@triton.jit
def own_starts(problem: Problem, index: tl.tuple, owner: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    if problem.schedule is None:
        return (owner * TILE,)
    else:
        return stationary_starts(problem.schedule, index, owner, TILE)


@triton.jit
def is_repeat(indices: tl.tuple, PLACE: tl.constexpr) -> tl.tensor:
    return PLACE > 0 and indices[PLACE][1] == indices[PLACE - 1][1]


@triton.jit
def band_of_queries(problem: Problem, index: tl.tuple, extent: Extent, starts: tl.tuple, TILES: tl.constexpr) -> Reach:
    first, last = starts[0] + extent.diagonal, last_of(starts, TILES.queries) + extent.diagonal
    start, clear_start, end, clear_end = 0, 0, extent.keys, problem.keys + TILES.keys
    if problem.left is not None:
        start = tl.minimum(keys_before(problem, index, extent, first - problem.left), tl.maximum(extent.keys - 1, 0))
        start = start // TILES.keys * TILES.keys
        clear_start = keys_before(problem, index, extent, last - problem.left)
    if problem.right is not None:
        end = keys_before(problem, index, extent, last + problem.right + 1)
        clear_end = keys_before(problem, index, extent, first + problem.right + 1)
    return Reach(start, end, clear_start, clear_end, extent.keys)


@triton.jit
def reach_of_queries(
    problem: Problem,
    indices: tl.tuple,
    extent: Extent,
    owner: tl.tensor,
    starts: tl.tuple,
    TILES: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
) -> Reach:
    """The keys for a tile of queries."""
    start, end, clear_start, clear_end, edge = band_of_queries(problem, indices[0], extent, starts, TILES)
    if problem.schedule is not None:
        start, end = 0, field_of(problem.schedule, indices[0], owner, STEPS) * TILES.keys
    SCAN_STEP: tl.constexpr = 2048 if TILES.queries == 16 else 512  # decoding has little work to hide a scan behind
    SCANNED_BIASES: tl.constexpr = 0 if problem.key_biases_everywhere else len(problem.key_biases)
    if len(problem.key_masks) + SCANNED_BIASES > 0:
        first_touched = tl.full([SCAN_STEP], extent.keys, tl.int32)
        last_kept = tl.full([SCAN_STEP], 0, tl.int32)
        for step in range(start, tl.maximum(end, start + 1), SCAN_STEP):
            passed = step + tl.arange(0, SCAN_STEP)
            keys = passed
            if problem.schedule is not None:
                RUN: tl.constexpr = run_length(problem.schedule.block, TILES.keys)
                entries = problem.schedule.entries + field_of(problem.schedule, indices[0], owner, FIRST_ENTRY)
                keys = start_of(tl.load(entries + passed // RUN, passed < end, other=0)) + passed % RUN
                keys = tl.where(passed < end, keys, extent.keys)
            for m in tl.static_range(len(indices)):
                kept = kept_keys(problem, indices[m], extent, keys, SCAN_STEP)
                touched = ~kept
                for n in tl.static_range(SCANNED_BIASES):
                    touched |= tl.load(row_pointers(problem.key_biases[n], indices[m], 0, keys), kept, other=0) != 0
                first_touched = tl.minimum(first_touched, tl.where(touched, keys, extent.keys))
                last_kept = tl.where(kept, passed, last_kept)
        edge = tl.min(first_touched, 0)
        if SKIP_PADDING and len(problem.key_masks) > 0:
            end = tl.minimum(end, tl.max(last_kept, 0) + 1)
    return Reach(start, tl.maximum(end, start + 1), clear_start, clear_end, edge)


@triton.jit
def reach_of_keys(problem: Problem, indices: tl.tuple, extent: Extent, starts: tl.tuple, TILES: tl.constexpr) -> Reach:
    """The queries for a tile of keys."""
    key, last_key = tile_of(starts, TILES.keys), tl.minimum(last_of(starts, TILES.keys), extent.keys - 1)
    first = position_of(problem, indices[0], extent, starts[0]) - extent.diagonal
    last = position_of(problem, indices[0], extent, last_key) - extent.diagonal
    start, clear_start, end, clear_end = 0, 0, extent.queries, problem.queries + TILES.queries
    if problem.right is not None:
        start, clear_start = tl.maximum(first - problem.right, 0), last - problem.right
    if problem.left is not None:
        end, clear_end = tl.minimum(last + problem.left + 1, end), first + problem.left + 1
    if problem.schedule is not None:
        start, end = 0, 2**30  # each head's walk has its own end
    elif len(problem.key_masks) > 0:
        kept = tl.full([TILES.keys], False, tl.int1)
        for m in tl.static_range(len(indices)):
            kept |= kept_keys(problem, indices[m], extent, key, TILES.keys)
        start = tl.where(tl.max(kept.to(tl.int32), 0) > 0, start, extent.queries)
    start = tl.minimum(start, extent.queries - 1) // TILES.queries * TILES.queries
    return Reach(start, tl.maximum(end, start + 1), clear_start, clear_end, starts[0])


@triton.jit
def steps_within(problem: Problem, index: tl.tuple, owner: tl.tensor, reach: Reach, STEP: tl.constexpr) -> Steps:
    """`owner` is the number of the program's own tile."""
    start, end, listed_end, first_entry = reach.start, reach.end, 0, 0
    if problem.schedule is not None:
        start, end = 0, tl.minimum(end, field_of(problem.schedule, index, owner, STEPS) * STEP)
        first_entry = field_of(problem.schedule, index, owner, FIRST_ENTRY)
    if problem.tile_lists is not None:
        start = rank_of(problem.tile_lists, index, owner, reach.start // STEP) * STEP
        listed_end = rank_of(problem.tile_lists, index, owner, tl.cdiv(reach.end, STEP))
        end = tl.maximum(listed_end * STEP, start + 1)
    tl.assume(end > start)
    return Steps(start, end, listed_end, first_entry)


@triton.jit
def share_of(steps: Steps, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> Steps:
    """One of `splits` parts of a walk. It may be empty."""
    each = tl.cdiv(tl.cdiv(steps.end - steps.start, STEP), splits) * STEP
    start = steps.start + split * each
    return Steps(start, tl.minimum(start + each, steps.end), steps.listed_end, steps.first_entry)


@triton.jit
def take_step(
    problem: Problem, index: tl.tuple, owner: tl.tensor, reach: Reach, steps: Steps, step: tl.tensor, STEP: tl.constexpr
) -> Step:
    starts, entries, is_partial = (step,), (), tl.full([], True, tl.int1)
    if problem.schedule is not None:
        entries = entries_of_step(problem.schedule, steps.first_entry, step, STEP)
        starts = [start_of(entry) for entry in entries]
    if problem.tile_lists is not None:
        tile, is_partial = listed(problem.tile_lists, index, owner, step // STEP, steps.listed_end, reach.start // STEP)
        starts = (tile * STEP,)
    on_band = (starts[0] < reach.clear_start) | (last_of(starts, STEP) >= reach.clear_end)
    return Step(starts, entries, on_band, is_partial)


@triton.jit
def kept_keys(problem: Problem, index: tl.tuple, extent: Extent, key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Which keys of a tile exist and pass the key-only masks."""
    keys = rows_from(key, KEYS)
    inside = keys < extent.keys
    kept = inside
    for n in tl.static_range(len(problem.key_masks)):
        kept &= tl.load(row_pointers(problem.key_masks[n], index, 0, keys), inside, other=0) != 0
    return kept


@triton.jit
def load_keys(
    problem: Problem, index: tl.tuple, extent: Extent, key: tl.tensor, on_edge: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """A tile of k and of v. Hidden keys are zeros in both, because a weight of 0 would not silence a NaN."""
    kept = rows_from(key, KEYS) < extent.keys
    if len(problem.key_masks) > 0:
        kept = tl.full([KEYS], True, tl.int1)
        if on_edge:
            kept = kept_keys(problem, index, extent, key, KEYS)
    k = load_rows(problem.k, index, key, kept, problem.qk_size)
    return k, load_rows(problem.v, index, key, kept, problem.v_size)
