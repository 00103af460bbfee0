"""How many queries and keys a matrix has, and where they lie: in a packed call, and after compaction.

The index of a packed matrix has three more entries, where its queries, keys and row terms start. Packed tensors have a
stride for one of those (see `Axes`), and the others ignore them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.matrices import offset_of
from pullback.ops.attention.common.block_mask import listed, rank_of
from pullback.ops.attention.common.params import Problem


class Extent(NamedTuple):
    queries: tl.tensor
    keys: tl.tensor  # after compaction, those that are kept
    diagonal: tl.tensor  # query i is aligned with the key at position i + diagonal


@triton.jit
def _sequence(bounds: tl.tensor, number: tl.tensor, total: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """Its start and length, clamped so that no bounds lead outside the tensors."""
    start = tl.minimum(tl.maximum(tl.load(bounds + number), 0), total)
    end = tl.minimum(tl.maximum(tl.load(bounds + number + 1), start), total)
    return start.to(tl.int32), tl.minimum(end - start, longest).to(tl.int32)


@triton.jit
def open_matrices(problem: Problem, indices: tl.tuple) -> tl.tuple:
    """The whole indices, and their extent. A program has several matrices only where all have the same."""
    queries, keys = problem.queries, problem.keys
    if problem.packing is not None:
        packing = problem.packing
        number = offset_of(indices[0], packing.numbering)
        query_start, queries = _sequence(packing.query_bounds, number, packing.queries, problem.queries)
        key_start, keys = _sequence(packing.key_bounds, number, packing.keys, problem.keys)
        indices = (indices[0] + (query_start, key_start, query_start // packing.block + number),)
    diagonal = 0 if problem.top_left else keys - queries
    if problem.kept_keys is not None:
        keys = rank_of(problem.kept_keys, indices[0], 0, problem.keys)
    return indices, Extent(queries, keys, diagonal)


@triton.jit
def position_of(problem: Problem, index: tl.tuple, extent: Extent, key: tl.tensor) -> tl.tensor:
    """Where a key, or each of a vector, lay before compaction."""
    if problem.kept_keys is None:
        return key
    else:
        return listed(problem.kept_keys, index, 0, key, extent.keys, 0)[0]


@triton.jit
def keys_before(problem: Problem, index: tl.tuple, extent: Extent, position: tl.tensor) -> tl.tensor:
    """The inverse: how many keys lie before any position."""
    if problem.kept_keys is None:
        return tl.minimum(tl.maximum(position, 0), extent.keys)
    else:
        return rank_of(problem.kept_keys, index, 0, tl.minimum(tl.maximum(position, 0), problem.keys))
