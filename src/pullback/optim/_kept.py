"""What backwards leave for `step()`: the lookups' linearised gradients, and each table's dense one, if any.

Scaling is deferred, and the norm is computed on demand. So a loop that does neither pays for neither.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pullback.ops.embedding.dispatch import DISPATCHER
from pullback.ops.embedding.linearised import LinearisedGradient, from_dense, joined
from pullback.ops.embedding.tables import TableSet
from pullback.optim._settings import Settings
from pullback.runtime.pickles import pickled_as
from pullback.runtime.uploads import is_capturing


@pickled_as("pullback.ops.embedding.kept.Reach")
class Reach(NamedTuple):
    """For sharded tables: whether a gradient touches rows on any rank, and on this one."""

    anywhere: bool = False
    here: bool = False

    def joined(self, other: "Reach") -> "Reach":
        return self if other == self else Reach(self.anywhere or other.anywhere, self.here or other.here)


NOWHERE = Reach()


class Owner(Protocol):
    settings: Settings

    @property
    def table_set(self) -> TableSet: ...

    def sum_over_shards(self, own: Tensor) -> Tensor: ...


class Kept:
    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)  # the tables hold this through `grad`, where no collector looks for cycles
        self._parts: list[LinearisedGradient] = []
        self._with_lookups: frozenset[int] = frozenset()
        self._dense: dict[int, Tensor] = {}
        self._whole: set[int] = set()  # tables of which every row is updated, even with a gradient of zeros
        self._factors: Tensor | None = None  # pending, for each table's linearised gradient
        self._unscale: Tensor | None = None  # GradScaler's, which applies before max_gradient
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
        return not self._with_lookups and not self._dense

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def add(self, linearised: LinearisedGradient, tables: frozenset[int], reach: Reach) -> None:
        if self._factors is not None:
            self._parts, self._factors = [self._with_factors(part) for part in self._parts], None
        self._parts += [linearised] * (linearised.keys.numel() > 0)
        self._with_lookups = self._with_lookups | tables if self._with_lookups else tables
        self._squares, self.reach = None, self.reach.joined(reach)
        self.is_captured = is_capturing(linearised.keys.device)

    def set_dense(self, table: int, gradient: Tensor) -> None:
        self._dense[table], self._squares = gradient, None
        self.reach = self.reach.joined(Reach(True, len(gradient) > 0))

    def mark_whole(self, table: int) -> None:
        self._whole |= {table} & self._dense.keys()

    def drop(self, tables: Iterable[int]) -> None:
        if not (dropped := frozenset(tables)):
            return
        self._drop_lookups(dropped)
        self._dense = {table: own for table, own in self._dense.items() if table not in dropped}
        self._whole -= dropped
        if self.is_empty:
            self._unscale, self.reach = None, NOWHERE

    def _drop_lookups(self, tables: frozenset[int]) -> None:
        if self._with_lookups <= tables:
            self._parts, self._factors, self._squares = [], None, None
        elif dropped := sorted(self._with_lookups & tables):
            self._parts = [part.without(self.owner.table_set.schema, dropped) for part in self._parts]
            self._squares = None
        self._with_lookups -= tables

    def to_scale(self, table: int | None) -> list[Tensor]:
        """The tensors that, multiplied in place, multiply one table's gradient, or every table's."""
        if self._factors is None:
            tables = self.owner.table_set.tables()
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
        table_set = self.owner.table_set
        scales = [part.scales_of_rows(table_set.schema) for part in self._parts if part.scales is not None]
        values = [*(part.gradient for part in self._parts), *scales]
        zero = table_set.tables()[0].new_zeros((), dtype=torch.float32)
        sums = (own.sum(dtype=torch.float32) * 0 for own in (*values, *self._dense.values()))
        return self.owner.sum_over_shards(sum(sums, zero))

    def squared_norms(self) -> Tensor:
        """The squared norm of each table's gradient."""
        if self._squares is not None:
            return self._squares
        table_set, tables = self.owner.table_set, self.owner.table_set.tables()
        squares: Tensor = tables[0].new_zeros(len(tables), dtype=_sum_dtype(tables[0]))
        if (linearised := self.linearised()) is not None:
            checked = table_set.checked(tables)
            squares = DISPATCHER.run("squared_norms", checked, tables, self._clamped(linearised)).to(squares.dtype)
        squares = self.owner.sum_over_shards(squares)
        self._squares = None if self._dense else squares  # a dense one may change through a view
        return squares

    def dense(self, table: int, lasting: bool) -> Tensor:
        """A table's gradient as an ordinary tensor. If `lasting`, it is kept, so that writes to it count."""
        known = self._dense.get(table)
        if known is not None and table not in self._with_lookups:
            return known
        table_set, tables = self.owner.table_set, self.owner.table_set.tables()
        total = torch.zeros_like(tables[table], dtype=_sum_dtype(tables[table]), requires_grad=False)
        if self._parts:
            others = [other for other in range(len(tables)) if other != table]
            linearised = self._clamped(self._of_lookups()).without(table_set.schema, others)
            targets = [total if own is tables[table] else None for own in tables]
            checked = table_set.checked(tables)
            DISPATCHER.run("dense_gradient", checked, targets, linearised)
        total = total if known is None else total.add_(known)
        total = total if self._unscale is not None else total.to(tables[table].dtype)
        if lasting:
            self._drop_lookups(frozenset([table]))
            self._dense[table], self._squares = total, None
        return total

    def linearised(self) -> LinearisedGradient | None:
        """The whole gradient. After one backward that nothing has scaled, this launches nothing."""
        parts = [self._of_lookups()] if self._parts else []
        for table, gradient in self._dense.items():
            own = from_dense(schema := self.owner.table_set.schema, table, gradient)
            if table not in self._whole:  # reading or clipping a gradient must not change which rows move
                own = own._replace(keys=own.keys.masked_fill((gradient == 0).all(1), schema.first_keys[-1]))
            parts += [own] * (len(gradient) > 0)
        return joined(parts) if parts else None

    def _of_lookups(self) -> LinearisedGradient:
        linearised = joined(self._parts)
        if self._factors is not None:
            linearised = self._with_factors(linearised)
        if self._unscale is None:
            return linearised
        if self.owner.settings["max_gradient"] is None:
            return linearised.scaled(self._unscale)
        return linearised._replace(gradient=linearised.gradient.to(_sum_dtype(linearised.gradient)) * self._unscale)

    def _with_factors(self, linearised: LinearisedGradient) -> LinearisedGradient:
        assert self._factors is not None
        table_set = self.owner.table_set
        ends = table_set.last_checked(table_set.tables()).first_keys()[1:-1]
        return linearised.scaled(self._factors[torch.bucketize(linearised.keys, ends, right=True)])

    def _clamped(self, linearised: LinearisedGradient) -> LinearisedGradient:
        if self.owner.settings["max_gradient"] is None:
            return linearised
        limit = self.owner.settings.on_device[0]
        return linearised._replace(
            gradient=linearised.gradient.to(_sum_dtype(linearised.gradient)).clamp(-limit, limit)
        )


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
