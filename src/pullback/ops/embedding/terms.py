"""The gradient of a set of tables, before each row's is summed.

    g[row] = sum(scale * gradient[source * unit :][:width] for the terms that have the row's key)

A row's *key* is its id, plus the rows of the tables before it. A term with the key after the last row's is ignored,
and one with the key VETO stops the whole update. Terms hold none of the caller's ids, so those may change afterwards.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.embedding.call import MAX_IDS, Schema
from pullback.runtime.plan import opaque

VETO = -1
WIDEST_VECTOR = 4  # what fp32 gradients allow; 16-bit rows follow, or threads would hold them in another order


class Terms(NamedTuple):
    keys: Tensor
    sources: Tensor
    scales: Tensor | None  # None is all ones
    gradient: Tensor  # flat
    unit: int

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))

    def all_scales(self) -> Tensor:
        return self.keys.new_ones(len(self.keys), dtype=torch.float32) if self.scales is None else self.scales

    def scaled(self, factor: Tensor | float) -> "Terms":
        return self._replace(scales=self.all_scales() * factor)

    def in_units(self, unit: int) -> "Terms":
        """`unit` divides the present one."""
        if unit == self.unit:
            return self
        return self._replace(sources=self.sources.long() * (self.unit // unit), unit=unit)

    def without(self, schema: Schema, tables: Sequence[int]) -> "Terms":
        keys, bounds = self.keys, schema.first_keys
        for _, group in itertools.groupby(enumerate(sorted(tables)), lambda pair: pair[1] - pair[0]):
            neighbours = [table for _, table in group]
            keys = keys.masked_fill((keys >= bounds[neighbours[0]]) & (keys < bounds[neighbours[-1] + 1]), bounds[-1])
        return self._replace(keys=keys)


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def extent_of(gradient: Tensor) -> int:
    """From its first element to its last."""
    steps = ((size - 1) * stride for size, stride in zip(gradient.shape, gradient.stride(), strict=True))
    return 1 + sum(steps) if gradient.numel() else 0


def flat(gradient: Tensor) -> Tensor:
    """Its whole extent. That is no view, so that it alone holds the memory once `gradient` is gone."""
    return opaque(Tensor.as_strided, gradient, (extent_of(gradient),), (1,)).data  # torch would pin a symbol


def no_terms(schema: Schema, like: Tensor) -> Terms:
    keys = like.new_empty(0, dtype=index_dtype(schema.first_keys[-1]))
    return Terms(keys, keys, None, like.new_empty(0), math.gcd(WIDEST_VECTOR, *schema.widths))


def dense_terms(schema: Schema, table: int, gradient: Tensor) -> Terms:
    """One for each row of a table."""
    unit, bounds = math.gcd(WIDEST_VECTOR, *schema.widths), schema.first_keys
    keys = torch.arange(bounds[table], bounds[table + 1], dtype=index_dtype(bounds[-1]), device=gradient.device)
    sources = torch.arange(len(keys), device=gradient.device) * (schema.widths[table] // unit)
    return Terms(keys, sources, None, gradient.reshape(-1), unit)


def joined(parts: Sequence[Terms]) -> Terms:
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
    return Terms(
        torch.cat([part.keys for part in parts]),
        torch.cat(sources),
        torch.cat([part.all_scales() for part in parts]) if is_scaled else None,
        torch.cat([part.gradient for part in parts]),
        unit,
    )
