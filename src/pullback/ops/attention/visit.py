"""Which tiles a program visits, and which of them lie on the edge.

The *edge* starts at the first key that a key-only mask or bias touches, or else where the keys end. Tiles before it
read none of those terms and check no bounds, so padding at the end of a sequence costs only the tile where it begins.
Tiles above the causal diagonal, and those after the last key that is kept, are not visited.
"""

import triton
import triton.language as tl

from pullback.ops.attention.call import Causal
from pullback.ops.attention.heads import load_rows
from pullback.ops.attention.problem import Problem
from pullback.runtime.matrices import row_pointers, unravel

BOTTOM_RIGHT = tl.constexpr(Causal.BOTTOM_RIGHT.value)
SCAN_STEP = tl.constexpr(512)


@triton.jit
def own_tiles(
    sizes: tl.tuple, length: tl.tensor, TILE: tl.constexpr, MATRICES: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tuple:
    """This program's matrices, neighbours along the inner axis, and the start of its tile in each.

    Where the inner axis runs out, the last matrix repeats. Its stores repeat harmlessly; sums must leave it out.
    """
    tiles = tl.cdiv(length, TILE)
    digits, rest = unravel(tl.program_id(0), (tiles, sizes[0], tl.cdiv(sizes[1], MATRICES)))
    tile, head, bundle = digits
    outer = unravel(rest, sizes[2:])[0]
    indices = ()
    for m in tl.static_range(MATRICES):
        indices += ((head, tl.minimum(bundle * MATRICES + m, sizes[1] - 1)) + outer,)
    return indices, (tiles - 1 - tile if LAST_FIRST else tile) * TILE


@triton.jit
def is_repeat(indices: tl.tuple, PLACE: tl.constexpr) -> tl.tensor:
    return PLACE > 0 and indices[PLACE][1] == indices[PLACE - 1][1]


@triton.jit
def last_key_of(problem: Problem, query: tl.tensor) -> tl.tensor:
    """The causal diagonal."""
    return query + (problem.keys - problem.queries if problem.causal == BOTTOM_RIGHT else 0)


@triton.jit
def end_of_keys(problem: Problem, query: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Past the last key that the causal mask leaves to a tile of queries."""
    return tl.minimum(problem.keys, last_key_of(problem, query + QUERIES)) if problem.causal else problem.keys


@triton.jit
def keys_to_walk(
    problem: Problem, indices: tl.tuple, query: tl.tensor, QUERIES: tl.constexpr, SKIP_PADDING: tl.constexpr
) -> tl.tuple:
    """Where the edge starts for a tile of queries, and where its walk ends.

    Every walk takes at least one step, and says so: given a path around a loop, ptxas serialises the products in it.
    """
    edge, end = problem.keys, end_of_keys(problem, query, QUERIES)
    if len(problem.key_masks) + len(problem.key_biases) > 0:
        first_touched = tl.full([SCAN_STEP], problem.keys, tl.int32)
        last_kept = tl.full([SCAN_STEP], 0, tl.int32)
        for key in range(0, end, SCAN_STEP):
            keys = key + tl.arange(0, SCAN_STEP)
            for m in tl.static_range(len(indices)):
                kept = kept_keys(problem, indices[m], key, SCAN_STEP)
                touched = ~kept
                for n in tl.static_range(len(problem.key_biases)):
                    touched |= tl.load(row_pointers(problem.key_biases[n], indices[m], 0, keys), kept, other=0) != 0
                first_touched = tl.minimum(first_touched, tl.where(touched, keys, problem.keys))
                last_kept = tl.where(kept, keys, last_kept)
        edge = tl.min(first_touched, 0)
        if SKIP_PADDING and len(problem.key_masks) > 0:
            end = tl.minimum(end, tl.max(last_kept, 0) + 1)
    end = tl.maximum(end, 1)
    tl.assume(end > 0)
    return edge, end


@triton.jit
def start_of_queries(problem: Problem, indices: tl.tuple, key: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Where a tile of keys starts walking the queries. As above, it takes at least one step."""
    start = tl.maximum(key - last_key_of(problem, 0), 0) if problem.causal else 0
    if len(problem.key_masks) > 0:
        kept = tl.full([TILES.keys], False, tl.int1)
        for m in tl.static_range(len(indices)):
            kept |= kept_keys(problem, indices[m], key, TILES.keys)
        start = tl.where(tl.max(kept.to(tl.int32), 0) > 0, start, problem.queries)
    start = tl.minimum(start, problem.queries - 1) // TILES.queries * TILES.queries
    tl.assume(problem.queries > start)
    return start


@triton.jit
def kept_keys(problem: Problem, index: tl.tuple, key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Which keys of a tile exist and pass the key-only masks."""
    keys = key + tl.arange(0, KEYS)
    inside = keys < problem.keys
    kept = inside
    for n in tl.static_range(len(problem.key_masks)):
        kept &= tl.load(row_pointers(problem.key_masks[n], index, 0, keys), inside, other=0) != 0
    return kept


@triton.jit
def load_keys(problem: Problem, index: tl.tuple, key: tl.tensor, edge_key: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """A tile of k and of v. Hidden keys are zeros in both, because a weight of 0 would not silence a NaN."""
    kept = key + tl.arange(0, KEYS) < problem.keys
    if len(problem.key_masks) > 0:
        kept = tl.full([KEYS], True, tl.int1)
        if key + KEYS > edge_key:
            kept = kept_keys(problem, index, key, KEYS)
    k = load_rows(problem.k, index, key, kept, problem.qk_size)
    return k, load_rows(problem.v, index, key, kept, problem.v_size)
