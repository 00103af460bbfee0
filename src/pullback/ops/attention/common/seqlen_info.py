"""How many queries and keys a matrix has, and where they lie: in a varlen call, and after key compaction.

Kernels address a matrix by an index, a tuple with an entry for each batch axis. In a varlen call three entries are
appended: where the sequence's queries, keys, and LSE and delta start. Each packed tensor has a stride for its own entry
(see `Axes`), and other tensors ignore all three. So the same loads serve padded and varlen batches.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pullback.device_lib.matrices import offset_of
from pullback.ops.attention.common.block_mask import listed, rank_of
from pullback.ops.attention.common.params import Problem


class SeqlenInfo(NamedTuple):
    queries: tl.tensor
    keys: tl.tensor  # after compaction, those that are kept
    diagonal: tl.tensor  # query i is aligned with the key at position i + diagonal


@triton.jit
def sequence_of(bounds: tl.tensor, number: tl.tensor, total: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """Its start and length, clamped so that no `cu_seqlens` lead outside the tensors."""
    start = tl.minimum(tl.maximum(tl.load(bounds + number), 0), total)
    end = tl.minimum(tl.maximum(tl.load(bounds + number + 1), start), total)
    return start.to(tl.int32), tl.minimum(end - start, longest).to(tl.int32)


@triton.jit
def load_seqlens(problem: Problem, indices: tl.tuple) -> tl.tuple:
    """The whole indices, and their lengths. A program has several matrices only where all have the same."""
    queries, keys = problem.queries, problem.keys
    if problem.varlen is not None:
        varlen = problem.varlen
        number = offset_of(indices[0], varlen.numbering)
        query_start, queries = sequence_of(varlen.cu_seqlens_q, number, varlen.total_q, problem.queries)
        key_start, keys = sequence_of(varlen.cu_seqlens_k, number, varlen.total_k, problem.keys)
        indices = (indices[0] + (query_start, key_start, query_start // varlen.lse_padding + number),)
    diagonal = 0 if problem.top_left else keys - queries
    if problem.kept_keys is not None:
        keys = rank_of(problem.kept_keys, indices[0], 0, problem.keys)
    return indices, SeqlenInfo(queries, keys, diagonal)


@triton.jit
def position_of(problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, key: tl.tensor) -> tl.tensor:
    """Where a key, or each of a vector, lay before compaction."""
    if problem.kept_keys is None:
        return key
    else:
        return listed(problem.kept_keys, index, 0, key, seqlen.keys, 0)[0]


@triton.jit
def keys_before(problem: Problem, index: tl.tuple, seqlen: SeqlenInfo, position: tl.tensor) -> tl.tensor:
    """The inverse: how many keys lie before any position."""
    if problem.kept_keys is None:
        return tl.minimum(tl.maximum(position, 0), seqlen.keys)
    else:
        return rank_of(problem.kept_keys, index, 0, tl.minimum(tl.maximum(position, 0), problem.keys))
