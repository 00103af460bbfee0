"""Remember what the host works out from plain numbers, in code that compilers trace too."""

import functools
import marshal
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

RESULTS_KEPT = 1024  # for each function

Function = TypeVar("Function", bound=Callable[..., Any])


def remembered(function: Function) -> Function:
    """For a pure function of positional arguments, whose result nobody changes. Its errors are not remembered."""
    results: dict[bytes, Any] = {}

    @functools.wraps(function)
    def recall(*arguments: object) -> Any:
        if torch.compiler.is_compiling():
            return function(*arguments)
        try:
            # Unlike a tuple, this takes lists, and tells 1 from 1.0 and True, which a check may refuse.
            key = marshal.dumps(arguments, 2)  # type: ignore[arg-type]
        except ValueError:  # a symbolic size, say
            return function(*arguments)
        if (result := results.get(key)) is None:
            if len(results) >= RESULTS_KEPT:
                results.clear()
            result = function(*arguments)
            if _is_plain(arguments):
                results[key] = result
        return result

    return cast(Function, recall)


def _is_plain(value: object) -> bool:
    """NumPy's values are marshalled as their bytes, without dtype or shape."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
