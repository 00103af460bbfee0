"""Symbolic indices. Running an index map on them records it, so that `_program.py` can simplify it for a kernel.

An index is a weighted sum of *atoms*. An atom is an upper coordinate, or a mixed-radix digit of another index.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False)
class Atom:
    size: int
    uppers: frozenset[int]  # those that it depends on


@dataclass(frozen=True)
class Index:
    terms: Mapping[Atom, int]
    constant: int = 0

    def __add__(self, other: "Index | int") -> "Index":
        other = as_index(other)
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in {**self.terms, **other.terms}}
        return Index({atom: weight for atom, weight in terms.items() if weight}, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Index":
        return Index({atom: weight * factor for atom, weight in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    __radd__ = __add__

    @property
    def bounds(self) -> tuple[int, int]:
        reaches = [weight * (atom.size - 1) for atom, weight in self.terms.items()]
        return self.constant + sum(min(x, 0) for x in reaches), self.constant + sum(max(x, 0) for x in reaches)


Indices = Sequence[Index | int]


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


class Split(NamedTuple):
    whole: Index
    digits: list[Atom]  # slowest first


class Check(NamedTuple):
    """The element is valid only if `0 <= value < size`."""

    value: Index
    size: int


class Trace:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.atoms = [Atom(size, frozenset([number])) for number, size in enumerate(sizes)]
        self.splits: list[Split] = []
        self.checks: list[Check] = []
        self._assumed: list[Check] = []

    @property
    def uppers(self) -> list[Index]:
        return [Index({atom: 1} if atom.size > 1 else {}) for atom in self.atoms]

    def within(self, value: Index | int, size: int) -> Index:
        """Make the element invalid unless `0 <= value < size`. A check that cannot fail is not recorded."""
        index = as_index(value)
        low, high = index.bounds
        if (low < 0 or high >= size) and Check(index, size) not in self.checks + self._assumed:
            self.checks.append(Check(index, size))
            if list(index.terms.values()) == [1] and index.constant == 0:
                self._narrow(next(iter(index.terms)), size)
        return index

    def assume_within(self, index: Index, size: int) -> Index:
        """Skip the bounds check of `index` against `size`, which the checks on its parts imply."""
        self._assumed.append(Check(index, size))
        return index

    def digits(self, value: Index | int, sizes: Sequence[int]) -> list[Index]:
        """The mixed-radix digits, slowest first. The element is invalid if `value` has no such digits."""
        whole = self.within(value, math.prod(sizes))
        if not whole.terms:
            strides = [max(math.prod(sizes[axis + 1 :]), 1) for axis in range(len(sizes))]
            return [
                Index({}, whole.constant // stride % max(size, 1)) for size, stride in zip(sizes, strides, strict=True)
            ]
        if sum(size > 1 for size in sizes) <= 1:
            return [whole if size > 1 else Index({}) for size in sizes]
        uppers = frozenset(upper for atom in whole.terms for upper in atom.uppers)
        atoms = [Atom(size, uppers) for size in sizes]
        self.splits.append(Split(whole, [atom for atom in atoms if atom.size > 1]))
        return [Index({atom: 1} if atom.size > 1 else {}) for atom in atoms]

    def _narrow(self, atom: Atom, size: int) -> None:
        """Later checks need only hold for valid elements. A digit's size is its radix, so that stays."""
        if atom in self.atoms:
            atom.size = max(size, 1)


def linear_index(digits: Sequence[Index | int], sizes: Sequence[int]) -> Index:
    """The inverse of `Trace.digits`."""
    total = Index({})
    for digit, size in zip(digits, sizes, strict=True):
        total = total * size + digit
    return total
