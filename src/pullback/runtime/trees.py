"""Values within tuples, lists and dicts. torch's pytrees would take most of the time that a recording does."""

import operator
from collections.abc import Callable
from typing import Any

_BRANCHES = (tuple, list, dict)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _BRANCHES) else (value,):
        if isinstance(item, _BRANCHES):
            found += leaves(item)
        else:
            found.append(item)
    return found


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to its leaves."""
    if not isinstance(value, _BRANCHES):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    items = [mapped(function, item) if isinstance(item, _BRANCHES) else function(item) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
