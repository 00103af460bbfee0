"""Which tiles a program's mainloop takes, and which masks each of them needs.

The local window bounds a range of tiles. Padding after the last kept key shortens it, and the block mask takes the
empty tiles out of it. A tile then pays only for the masks that reach it:

    crosses the window   a side of the window, such as the causal diagonal, passes through it
    partial              a dense mask hides some of it
    on the edge          it lies past the first key that a key-only mask or bias touches, or past the end of the keys

Every mainloop takes at least one step, and tells the compiler so: ptxas serialises the WGMMAs of a loop that can be
skipped. A step that was not needed finds its whole tile masked.

Under a layout the mainloops come ready made (see `block_layout/schedule.py`), and the loop counts the elements that it
has passed. A tile may then be several runs of rows, each with a start of its own.

A selection for each token has no runs of queries. There a stationary tile of queries is one token in a group's heads,
and a streamed one is any tokens of one head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.matrices import row_pointers, rows_from, unravel
from pullback.ops.attention.common.block_mask import listed, rank_of
from pullback.ops.attention.common.head_tiles import load_rows
from pullback.ops.attention.common.params import Problem
from pullback.ops.attention.common.seqlen_info import SeqlenInfo, keys_before, position_of
from pullback.ops.block_layout.schedule_device import (
    COUNT,
    FIRST_ENTRY,
    STEPS,
    entries_of_step,
    entry_at,
    field_of,
    last_of,
    listed_position,
    own_work_tile,
    run_length,
    start_of,
    stationary_starts,
    tile_of,
)


class BlockInfo(NamedTuple):
    """The range of the streamed axis that a work tile needs."""

    start: tl.tensor
    end: tl.tensor
    clear_start: tl.tensor  # between these two, the window keeps everything
    clear_end: tl.tensor
    edge_key: tl.tensor


class Mainloop(NamedTuple):
    """A loop's range, which goes up by the size of a tile."""

    start: tl.tensor
    end: tl.tensor
    listed_end: tl.tensor  # in tiles; under a selection, in entries
    first_entry: tl.tensor  # under a layout


class Step(NamedTuple):
    starts: tl.tuple  # of the streamed tile's runs; or one vector, of its tokens
    entries: tl.tuple  # under a layout
    crosses_window: tl.tensor
    is_partial: tl.tensor


class TileCoord(NamedTuple):
    """Where a tile of scores lies."""

    matrix: tl.tuple
    seqlen: SeqlenInfo
    query: tl.tensor  # the first, or a vector with each row's
    key_starts: tl.tuple
    step: Step
    on_edge: tl.tensor


@triton.jit
def own_work(
    problem: Problem,
    sizes: tl.tuple,
    length: tl.tensor,
    interleaved: tl.tensor,
    TILE: tl.constexpr,
    MATRICES: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tuple:
    """This program's matrices, neighbours along the inner axis; the number of its work tile in each; and its split.

    Where the inner axis runs out, the last matrix repeats. Its stores repeat harmlessly; sums must leave it out.
    """
    tiles, number = tl.cdiv(length, TILE), tl.program_id(0)
    if problem.schedule is not None:
        work, matrix = own_work_tile(problem.schedule)
        tiles = problem.schedule.each
        number = matrix * tiles + work
    elif problem.right is not None or (BY_KEY and problem.kept_keys is not None):
        # Mainloops differ in length. The longest of several matrices start first, so that none is left to run alone.
        turn, section = unravel(number, (interleaved, tiles))
        number = (section * interleaved + turn[0]) * tiles + (turn[1] if BY_KEY else tiles - 1 - turn[1])
    heads = sizes[0]
    if problem.schedule is not None and problem.schedule.by_token and not BY_KEY:
        heads = tl.cdiv(sizes[0], TILE)
    digits, rest = unravel(number, (tiles, heads, tl.cdiv(sizes[1], MATRICES)))
    tile, head, batch_group = digits
    outer, split = unravel(rest, sizes[2:])
    indices = ()
    for m in tl.static_range(MATRICES):
        indices += ((head, tl.minimum(batch_group * MATRICES + m, sizes[1] - 1)) + outer,)
    return indices, tile, split


@triton.jit
def starts_of_work(problem: Problem, index: tl.tuple, work_id: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    if problem.schedule is None:
        return (work_id * TILE,)
    else:
        return stationary_starts(problem.schedule, index, work_id, TILE)


@triton.jit
def queries_of_work(problem: Problem, indices: tl.tuple, starts: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The indices and the tile of queries. By token, the rows that the group's heads do not fill lie past the end."""
    if problem.schedule is not None and problem.schedule.by_token:
        heads = indices[0][0] * TILE + tl.arange(0, TILE)
        index = (tl.minimum(heads, problem.sizes[0] - 1),) + indices[0][1:]
        return (index,), tl.where(heads < problem.sizes[0], starts[0], problem.queries)
    else:
        return indices, tile_of(starts, TILE)


@triton.jit
def is_repeat(indices: tl.tuple, PLACE: tl.constexpr) -> tl.tensor:
    return PLACE > 0 and indices[PLACE][1] == indices[PLACE - 1][1]


@triton.jit
def keys_in_window(
    problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, starts: tl.tuple, CONFIG: tl.constexpr
) -> BlockInfo:
    first, last = starts[0] + seqlen.diagonal, last_of(starts, CONFIG.block_m) + seqlen.diagonal
    start, clear_start, end, clear_end = 0, 0, seqlen.keys, problem.keys + CONFIG.block_n
    if problem.left is not None:
        start = tl.minimum(keys_before(problem, index, seqlen, first - problem.left), tl.maximum(seqlen.keys - 1, 0))
        start = start // CONFIG.block_n * CONFIG.block_n
        clear_start = keys_before(problem, index, seqlen, last - problem.left)
    if problem.right is not None:
        end = keys_before(problem, index, seqlen, last + problem.right + 1)
        clear_end = keys_before(problem, index, seqlen, first + problem.right + 1)
    return BlockInfo(start, end, clear_start, clear_end, seqlen.keys)


@triton.jit
def key_range(
    problem: Problem,
    indices: tl.tuple,
    seqlen: SeqlenInfo,
    work_id: tl.tensor,
    starts: tl.tuple,
    CONFIG: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
) -> BlockInfo:
    """The keys for a tile of queries."""
    start, end, clear_start, clear_end, edge = keys_in_window(problem, indices[0], seqlen, starts, CONFIG)
    if problem.schedule is not None:
        start, end = 0, field_of(problem.schedule, indices[0], work_id, STEPS) * CONFIG.block_n
    SCAN_STEP: tl.constexpr = 2048 if CONFIG.block_m == 16 else 512  # decoding has little work to hide a scan behind
    SCANNED_BIASES: tl.constexpr = 0 if problem.key_biases_everywhere else len(problem.key_biases)
    if len(problem.key_masks) + SCANNED_BIASES > 0:
        first_touched = tl.full([SCAN_STEP], seqlen.keys, tl.int32)
        last_kept = tl.full([SCAN_STEP], 0, tl.int32)
        for step in range(start, tl.maximum(end, start + 1), SCAN_STEP):
            passed = step + tl.arange(0, SCAN_STEP)
            keys = passed
            if problem.schedule is not None and problem.schedule.listed > 0:
                first_entry = field_of(problem.schedule, indices[0], work_id, FIRST_ENTRY)
                count = field_of(problem.schedule, indices[0], work_id, COUNT)
                keys = listed_position(problem.schedule, first_entry, count, passed)
            elif problem.schedule is not None:
                RUN: tl.constexpr = run_length(problem.schedule.block, CONFIG.block_n)
                entries = problem.schedule.entries + field_of(problem.schedule, indices[0], work_id, FIRST_ENTRY)
                keys = start_of(tl.load(entries + passed // RUN, passed < end, other=0)) + passed % RUN
                keys = tl.where(passed < end, keys, seqlen.keys)
            for m in tl.static_range(len(indices)):
                kept = kept_keys(problem, indices[m], seqlen, keys, SCAN_STEP)
                touched = ~kept
                for n in tl.static_range(SCANNED_BIASES):
                    touched |= tl.load(row_pointers(problem.key_biases[n], indices[m], 0, keys), kept, other=0) != 0
                first_touched = tl.minimum(first_touched, tl.where(touched, keys, seqlen.keys))
                last_kept = tl.where(kept, passed, last_kept)
        edge = tl.min(first_touched, 0)
        if SKIP_PADDING and len(problem.key_masks) > 0:
            end = tl.minimum(end, tl.max(last_kept, 0) + 1)
    return BlockInfo(start, tl.maximum(end, start + 1), clear_start, clear_end, edge)


@triton.jit
def query_range(
    problem: Problem, indices: tl.tuple, seqlen: SeqlenInfo, starts: tl.tuple, CONFIG: tl.constexpr
) -> BlockInfo:
    """The queries for a tile of keys."""
    key, last_key = tile_of(starts, CONFIG.block_n), tl.minimum(last_of(starts, CONFIG.block_n), seqlen.keys - 1)
    first = position_of(problem, indices[0], seqlen, starts[0]) - seqlen.diagonal
    last = position_of(problem, indices[0], seqlen, last_key) - seqlen.diagonal
    start, clear_start, end, clear_end = 0, 0, seqlen.queries, problem.queries + CONFIG.block_m
    if problem.right is not None:
        start, clear_start = tl.maximum(first - problem.right, 0), last - problem.right
    if problem.left is not None:
        end, clear_end = tl.minimum(last + problem.left + 1, end), first + problem.left + 1
    if problem.schedule is not None:
        start, end = 0, 2**30  # each head's mainloop has its own end
    elif len(problem.key_masks) > 0:
        kept = tl.full([CONFIG.block_n], False, tl.int1)
        for m in tl.static_range(len(indices)):
            kept |= kept_keys(problem, indices[m], seqlen, key, CONFIG.block_n)
        start = tl.where(tl.max(kept.to(tl.int32), 0) > 0, start, seqlen.queries)
    start = tl.minimum(start, seqlen.queries - 1) // CONFIG.block_m * CONFIG.block_m
    return BlockInfo(start, tl.maximum(end, start + 1), clear_start, clear_end, starts[0])


@triton.jit
def mainloop_over(
    problem: Problem, index: tl.tuple, work_id: tl.tensor, block_info: BlockInfo, STEP: tl.constexpr
) -> Mainloop:
    """`work_id` is the number of the program's work tile."""
    start, end, listed_end, first_entry = block_info.start, block_info.end, 0, 0
    if problem.schedule is not None:
        start, end = 0, tl.minimum(end, field_of(problem.schedule, index, work_id, STEPS) * STEP)
        first_entry = field_of(problem.schedule, index, work_id, FIRST_ENTRY)
        if problem.schedule.listed > 0:
            listed_end = field_of(problem.schedule, index, work_id, COUNT)
    if problem.tile_lists is not None:
        start = rank_of(problem.tile_lists, index, work_id, block_info.start // STEP) * STEP
        listed_end = rank_of(problem.tile_lists, index, work_id, tl.cdiv(block_info.end, STEP))
        end = tl.maximum(listed_end * STEP, start + 1)
    tl.assume(end > start)
    return Mainloop(start, end, listed_end, first_entry)


@triton.jit
def split_of(mainloop: Mainloop, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> Mainloop:
    """One of `splits` parts of a mainloop, for split-KV. It may be empty."""
    each = tl.cdiv(tl.cdiv(mainloop.end - mainloop.start, STEP), splits) * STEP
    start = mainloop.start + split * each
    return Mainloop(start, tl.minimum(start + each, mainloop.end), mainloop.listed_end, mainloop.first_entry)


@triton.jit
def take_step(
    problem: Problem,
    index: tl.tuple,
    work_id: tl.tensor,
    block_info: BlockInfo,
    mainloop: Mainloop,
    step: tl.tensor,
    STEP: tl.constexpr,
) -> Step:
    starts, entries, is_partial = (step,), (), tl.full([], True, tl.int1)
    GATHERS_TOKENS: tl.constexpr = problem.schedule is not None and problem.schedule.listed == 1
    if GATHERS_TOKENS:
        starts = (listed_position(problem.schedule, mainloop.first_entry, mainloop.listed_end, step),)
    elif problem.schedule is not None:
        entries = entries_of_step(problem.schedule, mainloop.first_entry, mainloop.listed_end, step, STEP)
        starts = [start_of(entry) for entry in entries]
    if problem.tile_lists is not None:
        tile, is_partial = listed(
            problem.tile_lists, index, work_id, step // STEP, mainloop.listed_end, block_info.start // STEP
        )
        starts = (tile * STEP,)
    first, last = starts[0], last_of(starts, STEP)
    if GATHERS_TOKENS:
        last = listed_position(problem.schedule, mainloop.first_entry, mainloop.listed_end, step + STEP - 1)
        offsets, entries = step + tl.arange(0, STEP), (entry_at(problem.schedule, last),)
        starts = (listed_position(problem.schedule, mainloop.first_entry, mainloop.listed_end, offsets),)
    crosses_window = (first < block_info.clear_start) | (last >= block_info.clear_end)
    return Step(starts, entries, crosses_window, is_partial)


@triton.jit
def kept_keys(problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Which keys of a tile exist and pass the key-only masks."""
    keys = rows_from(key, KEYS)
    inside = keys < seqlen.keys
    kept = inside
    for n in tl.static_range(len(problem.key_masks)):
        kept &= tl.load(row_pointers(problem.key_masks[n], index, 0, keys), inside, other=0) != 0
    return kept


@triton.jit
def load_keys(
    problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, key: tl.tensor, on_edge: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """A tile of k and of v. Hidden keys are zeros in both, because a weight of 0 would not silence a NaN."""
    kept = rows_from(key, KEYS) < seqlen.keys
    if len(problem.key_masks) > 0:
        kept = tl.full([KEYS], True, tl.int1)
        if on_edge:
            kept = kept_keys(problem, index, seqlen, key, KEYS)
    k = load_rows(problem.k, index, key, kept, problem.qk_size)
    return k, load_rows(problem.v, index, key, kept, problem.v_size)


@triton.jit
def along_queries(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    """A scalar stands for all the queries."""
    if len(vector.shape) == 0:
        return vector
    else:
        return vector[None, :] if BY_KEY else vector[:, None]


@triton.jit
def along_keys(vector: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    return vector[:, None] if BY_KEY else vector[None, :]


@triton.jit
def keys_of_tile(coord: TileCoord, CONFIG: tl.constexpr) -> tl.tensor:
    return rows_from(tile_of(coord.key_starts, CONFIG.block_n), CONFIG.block_n)


@triton.jit
def positions_of(problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tuple:
    keys = position_of(problem, coord.matrix, coord.seqlen, keys_of_tile(coord, CONFIG))
    return along_queries(rows_from(coord.query, CONFIG.block_m), BY_KEY), along_keys(keys, BY_KEY)
