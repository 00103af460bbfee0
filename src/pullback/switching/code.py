"""What a module's forward may call, read from its bytecode. That only picks the layers to watch."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

# Their helpers serve every kind of layer.
_GENERAL = ("torch.", "pullback.", "transformers.utils.", "transformers.modeling_utils.", "transformers.masking_utils.")


def names_used_by(module: nn.Module) -> frozenset[str]:
    """The globals, attributes and keywords that its forward and its helpers read; and "@" if they multiply matrices.

    Submodules do not count. Other callables that it holds do, as diffusers' processors.
    """
    held = (own for name, own in vars(module).items() if callable(own) and name != "forward")
    kinds: list[Any] = [type(module), *(own if inspect.isfunction(own) else type(own) for own in held)]
    return _names(*kinds)


@functools.lru_cache(maxsize=256)
def _names(kind: Any, *held: Any) -> frozenset[str]:
    names: set[str] = set()
    others = (own if inspect.isfunction(own) else vars(own).get("__call__") for own in held)
    waiting, seen = [kind.forward, *filter(_is_specific, others)], set()
    while waiting:
        if not inspect.isfunction(function := inspect.unwrap(waiting.pop())) or function in seen:
            continue
        seen.add(function)
        waiting += filter(_is_specific, _enclosed_by(function))
        for name, is_global in set(_names_in(function.__code__)):
            names.add(name)
            methods = (vars(base).get(name) for base in kind.__mro__ if base is not nn.Module)
            waiting += filter(inspect.isfunction, (getattr(own, "__func__", own) for own in methods))
            named = function.__globals__.get(name) if is_global else None
            # The kernels package turns functions into modules.
            waiting += filter(_is_specific, [type(named).forward if isinstance(named, nn.Module) else named])
    return frozenset(names)


def _enclosed_by(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _is_specific(value: Any) -> bool:
    home = f"{value.__module__}." if inspect.isfunction(value) else "torch."
    return not home.startswith(_GENERAL) and home.partition(".")[0] not in sys.stdlib_module_names


def _names_in(code: CodeType) -> Iterator[tuple[str, bool]]:
    """With whether each is a global."""
    for own in dis.get_instructions(code):
        if own.opcode in dis.hasname and not own.opname.startswith("STORE"):
            yield own.argval, own.opname == "LOAD_GLOBAL"
        elif own.argrepr == "@" or own.opname == "BINARY_MATRIX_MULTIPLY":
            yield "@", False
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple):  # a call's keywords
            yield from ((own, False) for own in constant if isinstance(own, str))
