"""Turn an index map over a tensor into a short program: upper coordinates in; an offset, and whether it is valid, out.

Digits that are only recombined are never split, so a map that amounts to a reshape needs no division. Terms are grouped
by the coordinates that they depend on, so a tile computes most of them once a row or once a column.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from pullback.coords._index import Atom, Check, Index, Indices, Split, Trace

# An instruction is (operation, a, b), over a growing list of values: the upper coordinates, the numbers, the results.
ADD, MULTIPLY, DIVIDE, CHECK = range(4)
INT32_LIMIT = 2**31 - 2**20  # a tile may reach a little past the last coordinate

IndexMap = Callable[..., Indices]  # (trace, *uppers) -> an index for each of the tensor's axes


@dataclass(frozen=True)
class IndexProgram:
    code: tuple[int, ...]  # the last result is the offset
    numbers: tuple[int, ...]  # a divisor is followed by its magic multiplier and shift, for 32-bit division
    is_int64: bool
    vectors: tuple[int, ...]  # for each upper axis: aligned runs this long are contiguous, and share one mask
    steps: tuple[int, ...]  # for each upper axis: the offset's stride along it, until a digit wraps


def compile_map(tensor: Tensor, sizes: Sequence[int], index_map: IndexMap) -> IndexProgram:
    """An index outside the tensor makes its element invalid."""
    trace = Trace(sizes)
    offset = Index({})
    for index, size, stride in zip(index_map(trace, *trace.uppers), tensor.shape, tensor.stride(), strict=True):
        offset += trace.within(index, size) * stride
    offset, checks, splits = _fuse_digits(offset, trace.checks, trace.splits)

    indices = [offset, *(check.value for check in checks), *(split.whole for split in splits)]
    extremes = [*sizes, *(check.size for check in checks), *(bound for index in indices for bound in index.bounds)]
    extremes += [number for index in indices for number in (index.constant, *index.terms.values())]
    vectors = tuple(
        next((run for run in (8, 4, 2) if _is_vector(run, atom, offset, checks, splits)), 1) for atom in trace.atoms
    )
    steps = tuple(_step(atom, offset, splits) for atom in trace.atoms)
    return IndexProgram(
        *_Emitter(trace.atoms).emit(offset, checks, splits), max(map(abs, extremes)) >= INT32_LIMIT, vectors, steps
    )


def _fuse_digits(offset: Index, checks: list[Check], splits: list[Split]) -> tuple[Index, list[Check], list[Split]]:
    indices, kept = [offset, *(check.value for check in checks)], []
    for whole, digits in reversed(splits):
        groups = [[digits[0]]]
        for high, low in itertools.pairwise(digits):
            if all(index.terms.get(high, 0) == index.terms.get(low, 0) * low.size for index in indices):
                groups[-1].append(low)
            else:
                groups.append([low])
        fused = [Atom(math.prod(atom.size for atom in group), group[0].uppers) for group in groups]
        values = [whole] if len(groups) == 1 else [Index({atom: 1}) for atom in fused]
        for group, value in zip(groups, values, strict=True):
            indices = [_replace(index, group, value) for index in indices]
        if len(groups) > 1:
            indices.append(whole)
            kept.append(fused)
    wholes = indices[1 + len(checks) :]
    new_checks = [Check(index, check.size) for index, check in zip(indices[1:], checks, strict=False)]
    return indices[0], new_checks, [Split(*pair) for pair in zip(wholes, kept, strict=True)][::-1]


def _replace(index: Index, group: list[Atom], value: Index) -> Index:
    others = Index({atom: weight for atom, weight in index.terms.items() if atom not in group}, index.constant)
    return others + value * index.terms.get(group[-1], 0)


def _is_vector(run: int, upper: Atom, offset: Index, checks: list[Check], splits: list[Split]) -> bool:
    """Over an aligned run of `upper`, an index must either be constant, or count up from a multiple of `run`."""
    contiguous = {upper}

    def is_constant(index: Index) -> bool:
        return not contiguous & index.terms.keys()

    def is_contiguous(index: Index) -> bool:
        moving = [weight for atom, weight in index.terms.items() if atom in contiguous]
        others = [weight for atom, weight in index.terms.items() if atom not in contiguous]
        return moving == [1] and all(number % run == 0 for number in (*others, index.constant))

    for whole, digits in splits:
        if is_contiguous(whole) and digits[-1].size % run == 0:
            contiguous.add(digits[-1])
        elif not is_constant(whole):
            return False
    return is_contiguous(offset) and all(
        is_constant(index) or (is_contiguous(index) and size % run == 0) for index, size in checks
    )


def _step(upper: Atom, offset: Index, splits: list[Split]) -> int:
    moving = {upper}
    for whole, digits in splits:
        if moving & whole.terms.keys():
            moving.add(digits[-1])
    return abs(sum(offset.terms.get(atom, 0) for atom in moving))


class _Emitter:
    """Values are named ("upper", n), ("number", n) or ("result", n) until their counts are known."""

    def __init__(self, uppers: Sequence[Atom]) -> None:
        self._upper_count = len(uppers)
        self._values = {atom: ("upper", number) for number, atom in enumerate(uppers)}
        self._numbers: list[int] = []
        self._instructions: list[tuple[int, tuple[str, int], tuple[str, int]]] = []

    def emit(self, offset: Index, checks: list[Check], splits: list[Split]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        for whole, digits in splits:
            rest = self._sum(whole)
            for digit in digits[:0:-1]:
                shift = (digit.size - 1).bit_length()
                quotient = self._do(
                    DIVIDE, rest, self._number(digit.size, -(-(2 ** (31 + shift)) // digit.size), shift)
                )
                self._values[digit] = self._do(ADD, rest, self._do(MULTIPLY, quotient, self._number(-digit.size)))
                rest = quotient
            self._values[digits[0]] = rest
        for index, size in checks:
            self._do(CHECK, self._sum(index), self._number(size))
        if (result := self._sum(offset)) != ("result", len(self._instructions) - 1):
            self._do(ADD, result, self._number(0))

        firsts = {"upper": 0, "number": self._upper_count, "result": self._upper_count + len(self._numbers)}
        code = [(operation, *(firsts[kind] + n for kind, n in pair)) for operation, *pair in self._instructions]
        return tuple(itertools.chain.from_iterable(code)), tuple(self._numbers)

    def _number(self, *numbers: int) -> tuple[str, int]:
        self._numbers += numbers
        return "number", len(self._numbers) - len(numbers)

    def _do(self, operation: int, a: tuple[str, int], b: tuple[str, int]) -> tuple[str, int]:
        self._instructions.append((operation, a, b))
        return "result", len(self._instructions) - 1

    def _sum(self, index: Index) -> tuple[str, int]:
        """Later coordinates are added first: a kernel's first two are its tile's axes, and the rest are scalars."""

        def dependence(atom: Atom) -> list[int]:
            return sorted((-upper for upper in atom.uppers), reverse=True)

        total = self._number(index.constant) if index.constant or not index.terms else None
        for _, atoms in itertools.groupby(sorted(index.terms, key=dependence), dependence):
            part = None
            for atom in atoms:
                term = self._values[atom]
                if index.terms[atom] != 1:
                    term = self._do(MULTIPLY, term, self._number(index.terms[atom]))
                part = term if part is None else self._do(ADD, part, term)
            assert part is not None
            total = part if total is None else self._do(ADD, total, part)
        assert total is not None
        return total
