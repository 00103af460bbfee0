"""The source of a plan: guards and arithmetic first, so that a plan which does not fit has done nothing yet."""

import logging
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pullback.runtime.symbols import Algebra

UNFIT = object()  # what a plan returns for a call that it does not serve
_VARIABLE = re.compile(r"\b[st]\d+\b")

Plan = Callable[[list[Any], list[Any]], Any]


class Statement(NamedTuple):
    text: str
    defines: str | None = None  # if that is all that it does


class Listing:
    def __init__(self) -> None:
        self.algebra = Algebra()
        self.guards: list[str] = []  # on anything but symbols
        self.body: list[Statement] = []
        self._constants: dict[str, Any] = {"UNFIT": UNFIT, "gcd": math.gcd}
        self._names: dict[int, str] = {}

    def constant(self, value: object, hint: str = "constant") -> str:
        if id(value) not in self._names:
            name = self._names[id(value)] = re.sub(r"\W|^_+|_+$", "", hint) + f"_{len(self._names)}"
            self._constants[name] = value
        return self._names[id(value)]

    def compile(self, title: str, prologue: Iterable[str], result: str) -> Plan:
        """`prologue` names the items of the plan's arguments, `held` and `numbers`."""
        guards = [f"if not {own}: return UNFIT" for own in dict.fromkeys(self.guards)]
        statements = [Statement(own) for own in (*prologue, *guards)]
        for line in self.algebra.lines.values():
            if line.name is not None:
                statements.append(Statement(f"{line.name} = {line.expression}", line.name))
            elif failures := self.algebra.failures(line):
                statements.append(Statement(f"if {' or '.join(failures)}: return UNFIT"))
        source = "\n    ".join(["def plan(held, numbers):", *_live([*statements, *self.body], f"return {result}")])
        logging.getLogger("pullback.plans").debug("a new plan for %s:\n%s", title, source)
        exec(compile(source, f"<plan for {title}>", "exec"), self._constants)
        plan: Plan = self._constants.pop("plan")
        return plan


def _live(statements: list[Statement], last: str) -> list[str]:
    """Without what nothing reads; and with each tensor freed after its last use, as it was in the first call."""
    lines, needed = [last], set(_VARIABLE.findall(last))
    for text, defines in reversed(statements):
        if defines is None or defines in needed:
            used = set(_VARIABLE.findall(text))
            if freed := sorted(name for name in used - needed if name.startswith("t")):
                lines.append(f"del {', '.join(freed)}")
            lines.append(text)
            needed |= used
    return lines[::-1]
