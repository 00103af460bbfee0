"""The tables' gradient as linearised indices: one (key, source, scale) for each id, not yet summed by row.

    g[row] = sum(scale * gradient[source * unit :][:width] for the indices that have the row's key)

A row's *key* is its id plus the rows of the tables before it (FBGEMM's linear index). The key after the last row's is
ignored, and the key SKIP_UPDATE cancels the whole update. The source and the scale beside either may be unwritten
memory. The keys are a copy, so the caller may reuse its ids.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.embedding.call import MAX_IDS, Schema
from pullback.runtime.plan import opaque

SKIP_UPDATE = -1  # it sorts first
WIDEST_VECTOR = 4  # 16 bytes of an fp32 gradient. 16-bit rows match it, so that both get one register layout.


class LinearisedGradient(NamedTuple):
    keys: Tensor
    sources: Tensor  # where each id's row of `gradient` starts, in units
    scales: Tensor | None  # None is all ones
    gradient: Tensor  # of the output, flat
    unit: int  # in elements

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))

    def all_scales(self) -> Tensor:
        return self.keys.new_ones(len(self.keys), dtype=torch.float32) if self.scales is None else self.scales

    def scales_of_rows(self, schema: Schema) -> Tensor:
        """With zeros beside the keys that are no row's."""
        return self.all_scales().masked_fill((self.keys == SKIP_UPDATE) | (self.keys == schema.first_keys[-1]), 0)

    def scaled(self, factor: Tensor | float) -> "LinearisedGradient":
        return self._replace(scales=self.all_scales() * factor)

    def in_units(self, unit: int) -> "LinearisedGradient":
        """`unit` divides the present one."""
        if unit == self.unit:
            return self
        return self._replace(sources=self.sources.long() * (self.unit // unit), unit=unit)

    def without(self, schema: Schema, tables: Sequence[int]) -> "LinearisedGradient":
        keys, bounds = self.keys, schema.first_keys
        for _, group in itertools.groupby(enumerate(sorted(tables)), lambda pair: pair[1] - pair[0]):
            neighbours = [table for _, table in group]
            keys = keys.masked_fill((keys >= bounds[neighbours[0]]) & (keys < bounds[neighbours[-1] + 1]), bounds[-1])
        return self._replace(keys=keys)


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def extent_of(gradient: Tensor) -> int:
    """The number of elements of storage that it spans."""
    steps = ((size - 1) * stride for size, stride in zip(gradient.shape, gradient.stride(), strict=True))
    return 1 + sum(steps) if gradient.numel() else 0


def flat(gradient: Tensor) -> Tensor:
    """Its whole extent, and not as a view, so that it is the memory's sole owner once `gradient` is gone."""
    return opaque(Tensor.as_strided, gradient, (extent_of(gradient),), (1,)).data  # torch would pin a symbol


def empty_gradient(schema: Schema, like: Tensor) -> LinearisedGradient:
    keys = like.new_empty(0, dtype=index_dtype(schema.first_keys[-1]))
    return LinearisedGradient(keys, keys, None, like.new_empty(0), math.gcd(WIDEST_VECTOR, *schema.widths))


def from_dense(schema: Schema, table: int, gradient: Tensor) -> LinearisedGradient:
    """A table's dense gradient, as one index for each row."""
    unit, bounds = math.gcd(WIDEST_VECTOR, *schema.widths), schema.first_keys
    keys = torch.arange(bounds[table], bounds[table + 1], dtype=index_dtype(bounds[-1]), device=gradient.device)
    sources = torch.arange(len(keys), device=gradient.device) * (schema.widths[table] // unit)
    return LinearisedGradient(keys, sources, None, gradient.reshape(-1), unit)


def joined(parts: Sequence[LinearisedGradient]) -> LinearisedGradient:
    if len(parts) == 1:
        return parts[0]
    if (count := sum(len(part.keys) for part in parts)) > MAX_IDS:
        raise ValueError(f"one update takes at most {MAX_IDS} ids, but its lookups had {count}")
    unit = math.gcd(*(part.unit for part in parts))
    firsts = list(itertools.accumulate((len(part.gradient) // unit for part in parts), initial=0))
    sources = [
        part.in_units(unit).sources.to(index_dtype(firsts[-1])) + first
        for part, first in zip(parts, firsts, strict=False)
    ]
    is_scaled = any(part.scales is not None for part in parts)
    return LinearisedGradient(
        torch.cat([part.keys for part in parts]),
        torch.cat(sources),
        torch.cat([part.all_scales() for part in parts]) if is_scaled else None,
        torch.cat([part.gradient for part in parts]),
        unit,
    )
