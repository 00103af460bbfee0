"""What backwards leave for `step()`: the lookups' terms, and a dense gradient for each table that has one.

Scaling is only noted, and the norm is computed when it is asked for. So a loop that does neither pays for neither.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.paths import path_for
from pullback.ops.embedding.settings import Settings
from pullback.ops.embedding.terms import Terms, dense_terms, joined
from pullback.runtime.uploads import is_capturing


class Reach(NamedTuple):
    """Of sharded tables: whether a gradient is for any rank's rows, and for this one's."""

    anywhere: bool = False
    here: bool = False

    def joined(self, other: "Reach") -> "Reach":
        return self if other == self else Reach(self.anywhere or other.anywhere, self.here or other.here)


NOWHERE = Reach()


class Owner(Protocol):
    settings: Settings

    @property
    def bank(self) -> Bank: ...

    def sum_over_shards(self, own: Tensor) -> Tensor: ...


class Kept:
    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)  # the tables hold this through `grad`, where no collector looks for cycles
        self._parts: list[Terms] = []
        self._with_terms: frozenset[int] = frozenset()
        self._dense: dict[int, Tensor] = {}
        self._whole: set[int] = set()  # tables of which every row is updated, even with a gradient of zeros
        self._factors: Tensor | None = None  # for each table's terms
        self._unscale: Tensor | None = None  # for all terms, before max_gradient
        self._squares: Tensor | None = None
        self.reach, self.is_captured = NOWHERE, False
        self.is_passed_over = False  # by another optimizer's step
        self.is_zeroed = False  # by that optimizer since: it is left for step(), but not for the next backward

    @property
    def owner(self) -> Owner:
        if (owner := self._owner()) is None:
            raise RuntimeError("this gradient belongs to embedding tables that are gone, or have another optimizer")
        return owner

    def belongs_to(self, owner: Owner) -> bool:
        return self._owner() is owner

    @property
    def is_empty(self) -> bool:
        return not self._with_terms and not self._dense

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def add(self, terms: Terms, tables: frozenset[int], reach: Reach) -> None:
        if self._factors is not None:
            self._parts, self._factors = [self._with_factors(part) for part in self._parts], None
        self._parts += [terms] * (terms.keys.numel() > 0)
        self._with_terms = self._with_terms | tables if self._with_terms else tables
        self._squares, self.reach = None, self.reach.joined(reach)
        self.is_captured = is_capturing(terms.keys.device)

    def set_dense(self, table: int, gradient: Tensor) -> None:
        self._dense[table], self._squares = gradient, None
        self.reach = self.reach.joined(Reach(True, len(gradient) > 0))

    def mark_whole(self, table: int) -> None:
        self._whole |= {table} & self._dense.keys()

    def drop(self, tables: Iterable[int]) -> None:
        if not (dropped := frozenset(tables)):
            return
        self._drop_terms(dropped)
        self._dense = {table: own for table, own in self._dense.items() if table not in dropped}
        self._whole -= dropped
        if self.is_empty:
            self._unscale, self.reach = None, NOWHERE

    def _drop_terms(self, tables: frozenset[int]) -> None:
        if self._with_terms <= tables:
            self._parts, self._factors, self._squares = [], None, None
        elif dropped := sorted(self._with_terms & tables):
            self._parts = [part.without(self.owner.bank.schema, dropped) for part in self._parts]
            self._squares = None
        self._with_terms -= tables

    def to_scale(self, table: int | None) -> list[Tensor]:
        """The tensors that, multiplied in place, multiply one table's gradient, or every table's."""
        if self._factors is None:
            tables = self.owner.bank.tables()
            self._factors = tables[0].new_ones(len(tables), dtype=_sum_dtype(tables[0]))
        self._squares = None
        if table is None:
            return [self._factors, *self._dense.values()]
        return [self._factors[table], *([self._dense[table]] if table in self._dense else [])]

    def unscale(self, inverse: Tensor) -> None:
        """Undo the loss's scale, however many optimizers ask. GradScaler passes 1 when it only checks."""
        inverse = inverse.reshape(())
        before = torch.ones_like(inverse) if self._unscale is None else self._unscale
        self._unscale, self._squares = torch.where(inverse == 1, before, inverse), None
        for table, gradient in self._dense.items():
            gradient = gradient.float() if gradient.dtype == torch.float16 else gradient  # or it would underflow
            self._dense[table] = gradient.mul_(self._unscale / before)

    def zero_if_finite(self) -> Tensor:
        values = [own for part in self._parts for own in (part.gradient, part.scales) if own is not None]
        zero = self.owner.bank.tables()[0].new_zeros((), dtype=torch.float32)
        sums = (own.sum(dtype=torch.float32) * 0 for own in (*values, *self._dense.values()))
        return self.owner.sum_over_shards(sum(sums, zero))

    def squared_norms(self) -> Tensor:
        """Of each table's gradient."""
        if self._squares is not None:
            return self._squares
        bank, tables = self.owner.bank, self.owner.bank.tables()
        squares: Tensor = tables[0].new_zeros(len(tables), dtype=_sum_dtype(tables[0]))
        if (terms := self.terms()) is not None:
            snapshot = bank.checked(tables)
            squares = path_for(snapshot).squared_norms(snapshot, tables, self._clamped(terms)).to(squares.dtype)
        squares = self.owner.sum_over_shards(squares)
        self._squares = None if self._dense else squares  # a dense one may change through a view
        return squares

    def dense(self, table: int, lasting: bool) -> Tensor:
        """A table's gradient as an ordinary tensor. Only if it is `lasting` do changes to it count."""
        known = self._dense.get(table)
        if known is not None and table not in self._with_terms:
            return known
        bank, tables = self.owner.bank, self.owner.bank.tables()
        total = torch.zeros_like(tables[table], dtype=_sum_dtype(tables[table]), requires_grad=False)
        if self._parts:
            others = [other for other in range(len(tables)) if other != table]
            terms = self._clamped(self._of_lookups()).without(bank.schema, others)
            targets = [total if own is tables[table] else None for own in tables]
            snapshot = bank.checked(tables)
            path_for(snapshot).add_terms(snapshot, targets, terms)
        total = total if known is None else total.add_(known)
        total = total if self._unscale is not None else total.to(tables[table].dtype)
        if lasting:
            self._drop_terms(frozenset([table]))
            self._dense[table], self._squares = total, None
        return total

    def terms(self) -> Terms | None:
        """All of it. After one backward that nothing has scaled, this launches nothing."""
        parts = [self._of_lookups()] if self._parts else []
        for table, gradient in self._dense.items():
            own = dense_terms(schema := self.owner.bank.schema, table, gradient)
            if table not in self._whole:  # reading or clipping a gradient must not change which rows move
                own = own._replace(keys=own.keys.masked_fill((gradient == 0).all(1), schema.first_keys[-1]))
            parts += [own] * (len(gradient) > 0)
        return joined(parts) if parts else None

    def _of_lookups(self) -> Terms:
        terms = joined(self._parts)
        if self._factors is not None:
            terms = self._with_factors(terms)
        if self._unscale is None:
            return terms
        if self.owner.settings["max_gradient"] is None:
            return terms.scaled(self._unscale)
        return terms._replace(gradient=terms.gradient.to(_sum_dtype(terms.gradient)) * self._unscale)

    def _with_factors(self, terms: Terms) -> Terms:
        assert self._factors is not None
        bank = self.owner.bank
        ends = bank.last_checked(bank.tables()).first_keys()[1:-1]
        return terms.scaled(self._factors[torch.bucketize(terms.keys, ends, right=True)])

    def _clamped(self, terms: Terms) -> Terms:
        if self.owner.settings["max_gradient"] is None:
            return terms
        limit = self.owner.settings.on_device[0]
        return terms._replace(gradient=terms.gradient.to(_sum_dtype(terms.gradient)).clamp(-limit, limit))


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
