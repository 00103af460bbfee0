"""A copy through index maps: the one operation under gather, scatter-add, fold, unfold and changes of memory format.

    target[target_map(row, column)] = sum(source[source_map(row, column, term)] for each term)

Invalid elements read as zero, and are not written.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.coords._index import Index, Indices, Trace
from pullback.coords._program import IndexMap, IndexProgram, compile_map
from pullback.coords._view import follow


class Copy(NamedTuple):
    """Both maps take a coordinate for each of `rows` and then `columns`. The source's also takes those of `terms`."""

    rows: Sequence[int]
    columns: Sequence[int]
    source_map: IndexMap
    target_map: IndexMap
    terms: Sequence[int] = ()
    accumulates: bool = False  # into the target, whose elements may be reached many times

    @property
    def sizes(self) -> tuple[int, int, int]:
        return math.prod(self.rows), math.prod(self.columns), math.prod(self.terms)

    def programs(self, source: Tensor, target: Tensor) -> tuple[IndexProgram, IndexProgram]:
        rows, columns, terms = self.sizes

        def unravel(trace: Trace, row: Index, column: Index) -> list[Index]:
            return trace.digits(row, self.rows) + trace.digits(column, self.columns)

        def in_source(trace: Trace, row: Index, column: Index, term: Index) -> Indices:
            return self.source_map(trace, *unravel(trace, row, column), *trace.digits(term, self.terms))

        def in_target(trace: Trace, row: Index, column: Index) -> Indices:
            return self.target_map(trace, *unravel(trace, row, column))

        # One more than there are, so that the bounds checks of partial tiles are kept.
        extents = rows + 1, columns + 1
        return compile_map(source, (*extents, terms), in_source), compile_map(target, extents, in_target)


def identity(trace: Trace, *indices: Index) -> Indices:
    return indices


def gathering(shape: Sequence[int], chain: Sequence[int]) -> Copy:
    """From a view's base into a tensor of the view's `shape`."""

    def base_index(trace: Trace, *uppers: Index) -> list[Index]:
        return follow(chain, trace, uppers)

    split = max(len(shape) - 1, 0)
    while split > 0 and math.prod(shape[split:]) < 32:  # enough columns for a warp
        split -= 1
    return Copy(shape[:split], shape[split:], base_index, identity)


def scattering(shape: Sequence[int], chain: Sequence[int], accumulates: bool) -> Copy:
    """From a tensor of a view's `shape` into its base."""
    rows, columns, in_base, in_view, *_ = gathering(shape, chain)
    return Copy(rows, columns, in_view, in_base, accumulates=accumulates)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
