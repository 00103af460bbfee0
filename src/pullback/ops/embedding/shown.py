"""The `grad`s of all trained tables, set and recognised at once.

Making a tensor for each table costs more than all else that a step does for it. So those of one step serve the next,
unless a user has held on to one, which must go on showing its own step.
"""

import collections
import operator
import sys
import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, repeat

from torch import Tensor

from pullback.ops.embedding.kept import Kept
from pullback.ops.embedding.kept_gradient import Cell, KeptGradient
from pullback.ops.embedding.snapshot import Trained

_exhaust = collections.deque[None](maxlen=0).extend


def set_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    _exhaust(map(setattr, parameters, repeat("grad"), gradients))


class Shown:
    """While the gradients are shown only the tables hold them, so that dropping them frees what was kept."""

    def __init__(self, trained: Trained) -> None:
        self.trained = trained
        self._marks: list[object] = [object()]  # of what each `grad` was set to
        self._spare: list[KeptGradient] = []
        self._attributes = 0

    def show(self, kept: Kept) -> None:
        parameters, flags = self.trained.parameters, self.trained.flags
        gradients, self._spare = self._spare, []
        if gradients:
            gradients[0].cell.kept = kept
            try:
                set_gradients(compress(parameters, flags), gradients)
                return
            except RuntimeError:  # a table has another dtype by now
                pass
        cell = Cell(kept)
        made = [
            KeptGradient.sharing(cell, number, own) if flags[number] else None for number, own in enumerate(parameters)
        ]
        gradients = [own for own in made if own is not None]
        self._marks = [None if own is None else own.mark for own in made]
        self._attributes = sum(map(len, map(vars, gradients)))
        set_gradients(compress(parameters, flags), gradients)

    def is_all_of(self, gradients: Sequence[Tensor | None]) -> bool:
        """Whether every table's `grad` is as `show` left it."""
        return all(map(operator.is_, map(getattr, gradients, repeat("mark"), gradients), self._marks))

    def take_back(self, gradients: list[Tensor | None]) -> None:
        """Given the only list of the `grad`s that the tables had, once they are dropped. It is emptied."""
        if not self.is_all_of(gradients):
            return
        spare: list[KeptGradient] = [*compress(gradients, self.trained.flags)]  # type: ignore[list-item]
        gradients.clear()
        # The list and the call have a reference each. A holder in C++ adds one, as one in Python does.
        if (
            sum(map(sys.getrefcount, spare)) == 2 * len(spare)
            and not any(map(weakref.getweakrefcount, spare))
            and sum(map(len, map(vars, spare))) == self._attributes
        ):
            del spare[0].cell.kept
            self._spare = spare
