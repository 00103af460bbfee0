"""Numbers that change from call to call, while a plan is recorded.

A symbol has this call's value, and a name in the plan's code. Arithmetic writes a line that computes the result again.
A comparison gives this call's answer, and writes a *guard*: the plan serves only calls with the same answer. Any other
use, as an index or a key say, *pins* the symbol to its value. So code need not know that it was given one.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Number = int | float


class Line(NamedTuple):
    name: str | None  # None for a guard
    expression: str
    roots: frozenset[str]


class Range:
    """What the guards on one integer leave. Most comparisons are with constants, and most of those repeat others."""

    def __init__(self) -> None:
        self.least, self.most = -math.inf, math.inf
        self.gaps: set[int] = set()

    def narrow(self, value: int, sign: str, other: int) -> None:
        """To the integers that compare with `other` as `value` does."""
        if sign in ("==", "!=") and value == other:
            self.least = self.most = value
        elif sign in ("==", "!="):
            self.gaps.add(other)
        elif value >= (border := other + (sign in ("<=", ">"))):
            self.least = max(self.least, border)
        else:
            self.most = min(self.most, border - 1)

    def failures(self, name: str) -> list[str]:
        if self.least == self.most:
            return [f"{name} != {self.least}"]
        bounds = [f"{name} {sign} {own}" for sign, own in (("<", self.least), (">", self.most)) if math.isfinite(own)]
        return bounds + [f"{name} == {own}" for own in sorted(self.gaps) if self.least <= own <= self.most]


class Algebra:
    """The symbols of one recording. Its *roots* are those that a call supplies."""

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.ranges: dict[str, Range] = {}
        self.pinned: set[str] = set()
        self.is_open, self.has_roots = True, False

    def root(self, name: str, value: Number) -> "Symbol":
        self.has_roots = True
        return Symbol(self, name, value, frozenset([name]))

    def derive(self, expression: str, value: Number, roots: frozenset[str]) -> "Symbol":
        name = self.lines.setdefault(expression, Line(f"s{len(self.lines)}", expression, roots)).name
        assert name is not None
        return Symbol(self, name, value, roots)

    def guard(self, condition: str, holds: bool, roots: frozenset[str]) -> bool:
        failure = f"not {condition}" if holds else condition
        self.lines.setdefault(failure, Line(None, failure, roots))
        return holds

    def range_of(self, symbol: "Symbol") -> Range:
        self.lines.setdefault(symbol.name, Line(None, symbol.name, symbol.roots))
        return self.ranges.setdefault(symbol.name, Range())

    def failures(self, guard: Line) -> list[str]:
        """The conditions under which a call does not fit."""
        if guard.roots <= self.pinned:
            return []
        return self.ranges[name].failures(name) if (name := guard.expression) in self.ranges else [guard.expression]


class Symbol:
    __slots__ = ("algebra", "name", "roots", "value")

    def __init__(self, algebra: Algebra, name: str, value: Number, roots: frozenset[str]) -> None:
        self.algebra, self.name, self.value, self.roots = algebra, name, value, roots

    @property
    def varies(self) -> bool:
        """One that outlived its recording, in some cache, was pinned when it was hashed."""
        return self.algebra.is_open and not self.roots <= self.algebra.pinned

    def pin(self) -> Any:
        if self.name in self.roots:
            self.algebra.pinned.add(self.name)
        else:
            _compare("==", operator.eq, self, self.value)
        return self.value

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __bool__(self) -> bool:
        return _compare("!=", operator.ne, self, 0)

    def __neg__(self) -> Any:
        return _apply("-{}", operator.neg, self)

    def __round__(self) -> Any:
        return _apply("round({})", round, self)

    def bit_length(self) -> Any:
        return _apply("{}.bit_length()", int.bit_length, self)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, form: str) -> str:
        return format(self.value, form)


def source_of(number: Any) -> str:
    if isinstance(number, Symbol):
        return number.name if number.varies else source_of(number.value)
    return f"float('{number}')" if not math.isfinite(number) else f"({number})" if number <= 0 else repr(number)


def value_of(number: Any) -> Any:
    """For this call alone. Nothing that a plan keeps may depend on it."""
    return number.value if isinstance(number, Symbol) else number


def pinned(number: Any) -> Any:
    return number.pin() if isinstance(number, Symbol) else number


def roots_of(numbers: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*[own.roots for own in numbers if isinstance(own, Symbol) and own.varies])


def calculated(function: Callable[..., Any], *numbers: Number) -> int:
    """`int`, `min`, `max` or `math.gcd` with no guard, where a plan for each of their outcomes would be a waste."""
    result: int = _apply(f"{function.__name__}({', '.join(['{}'] * len(numbers))})", function, *numbers)
    return result


def _algebra_of(numbers: Iterable[Any]) -> Algebra | None:
    return next((own.algebra for own in numbers if isinstance(own, Symbol) and own.varies), None)


def _apply(form: str, function: Callable[..., Any], *operands: Any) -> Any:
    value = function(*map(value_of, operands))
    if (algebra := _algebra_of(operands)) is None:
        return value
    return algebra.derive(form.format(*map(source_of, operands)), value, roots_of(operands))


def _compare(sign: str, function: Callable[..., Any], left: Any, right: Any) -> bool:
    holds, sides = bool(function(value_of(left), value_of(right))), (source_of(left), source_of(right))
    if (algebra := _algebra_of((left, right))) is None or sides[0] == sides[1]:
        return holds
    if type(right) is int and type(left.value) is int:
        algebra.range_of(left).narrow(left.value, sign, right)
        return holds
    return algebra.guard(f" {sign} ".join(sides), holds, roots_of((left, right)))


def _calculate(sign: str, function: Callable[..., Any], left: Any, right: Any) -> Any:
    for symbol, other in ((left, right), (right, left)):
        if type(other) is int and (sign, other) in (("+", 0), ("*", 1)):
            return symbol
    return _apply(f"{{}} {sign} {{}}", function, left, right)


def _method(serve: Callable[..., Any], sign: str, name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(symbol: Symbol, other: Any) -> Any:
        if type(other) in (int, float, bool, Symbol):
            return serve(sign, function, *((other, symbol) if is_reflected else (symbol, other)))
        if other is None or isinstance(other, str):
            return NotImplemented
        return function(other, symbol.pin()) if is_reflected else function(symbol.pin(), other)

    return method


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITS = {"and": "&", "or": "|", "lshift": "<<", "rshift": ">>"}
for _name, _sign in _COMPARISONS.items():
    setattr(Symbol, f"__{_name}__", _method(_compare, _sign, _name))
for _name, _sign in (_ARITHMETIC | _BITS).items():
    setattr(Symbol, f"__{_name}__", _method(_calculate, _sign, _name))
    setattr(Symbol, f"__r{_name}__", _method(_calculate, _sign, _name, is_reflected=True))
