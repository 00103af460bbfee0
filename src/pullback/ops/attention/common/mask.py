"""Where masks are applied to a tile of scores. `block_info.py` has already skipped the tiles that they hide whole.

They use `tl.where`, not an added -inf, so that a masked NaN does not propagate.
"""

import triton
import triton.language as tl

from pullback.device_lib.exponentials import NEG_INF
from pullback.device_lib.matrices import row_pointers, rows_from
from pullback.ops.attention.common.block_info import (
    TileCoord,
    along_keys,
    along_queries,
    kept_keys,
    keys_of_tile,
    positions_of,
)
from pullback.ops.attention.common.block_mask import MASK_BLOCK
from pullback.ops.attention.common.params import Problem
from pullback.ops.block_layout.schedule_device import is_stored, lacks_any


@triton.jit
def apply_mask(
    scores: tl.tensor, problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    # Under BY_KEY a hidden key reaches only its own row of the results, which the kernel zeroes.
    if not BY_KEY and coord.on_edge:
        kept = kept_keys(problem, coord.matrix, coord.seqlen, keys_of_tile(coord, CONFIG), CONFIG.block_n)
        scores = tl.where(kept[None, :], scores, NEG_INF)
    if (problem.left is not None or problem.right is not None) and coord.step.crosses_window:
        queries, keys = positions_of(problem, coord, CONFIG, BY_KEY)
        if problem.left is not None:
            scores = mask_before(scores, keys, queries + (coord.seqlen.diagonal - problem.left))
        if problem.right is not None:
            scores = mask_after(scores, keys, queries + (coord.seqlen.diagonal + problem.right))
    if len(problem.mask_bits) > 0 and coord.step.is_partial:
        # Fetching the bits ahead of the branch takes a stage from the keys' pipeline, and is slower.
        scores = tl.where(_kept_by_bits(problem, coord, CONFIG, BY_KEY), scores, NEG_INF)
    if problem.schedule is not None and lacks_any(problem.schedule, coord.step.entries, scores.shape[0]):
        if BY_KEY and problem.schedule.by_token:
            stored = (coord.query < problem.queries)[None, :]
        else:
            stored = is_stored(problem.schedule, coord.step.entries, scores.shape[0], scores.shape[1])
        scores = tl.where(stored, scores, NEG_INF)
    HAS_PAIR_BIAS: tl.constexpr = len(problem.staged_biases) + len(problem.biases) > 0
    if problem.varlen is not None and (
        HAS_PAIR_BIAS or (BY_KEY and (problem.schedule is not None or problem.table is not None))
    ):
        # Past the end of a sequence a bias may hold anything, and under a layout there is no LSE.
        present = rows_from(coord.query, CONFIG.block_m) < coord.seqlen.queries
        scores = tl.where(along_queries(present, BY_KEY), scores, NEG_INF)
    return scores


@triton.jit
def mask_before(scores: tl.tensor, positions: tl.tensor, first: tl.tensor) -> tl.tensor:
    """One side of a local window."""
    return tl.where(positions >= first, scores, NEG_INF)


@triton.jit
def mask_after(scores: tl.tensor, positions: tl.tensor, last: tl.tensor) -> tl.tensor:
    return tl.where(positions <= last, scores, NEG_INF)


@triton.jit
def _load_word(
    problem: Problem, coord: TileCoord, key: tl.tensor, CONFIG: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """For each query, the bits that all masks keep among the 32 keys around `key`."""
    queries, word = rows_from(coord.query, CONFIG.block_m), tl.full([CONFIG.block_m], -1, tl.int32)
    inside = (queries < problem.queries) & (key < problem.keys)
    for n in tl.static_range(len(problem.mask_bits)):
        word &= tl.load(row_pointers(problem.mask_bits[n], coord.matrix, key // MASK_BLOCK, queries), inside, other=0)
    return along_queries(word, BY_KEY)


@triton.jit
def _kept_by_bits(problem: Problem, coord: TileCoord, CONFIG: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    KEYS: tl.constexpr = CONFIG.block_n
    RUN: tl.constexpr = KEYS // len(coord.key_starts)
    WIDTH: tl.constexpr = RUN if RUN < MASK_BLOCK else MASK_BLOCK
    columns, word = along_keys(tl.arange(0, KEYS), BY_KEY), 0
    for across in tl.static_range(0, KEYS, WIDTH):
        key = tl.cast(coord.key_starts[across // RUN], tl.int32) + across % RUN
        own = _load_word(problem, coord, key, CONFIG, BY_KEY)
        if WIDTH < MASK_BLOCK:
            own >>= key % MASK_BLOCK
        word = own if across == 0 else tl.where(columns >= across, own, word)
    return (word >> (columns % WIDTH)) & 1 != 0
