"""What a layer's running code will do next, read from the frames between its forward and the call that we caught."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal

Use = Literal["none", "returned", "other"]

_CHECKPOINTING = ("torch.utils.checkpoint", "torch.autograd.function")
_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def frames_within(entry: CodeType | None) -> Iterator[FrameType]:
    """The innermost first, without ours."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not entry:
        if not frame.f_globals.get("__name__", "").startswith("pullback."):
            yield frame
        frame = frame.f_back


def is_checkpointed_within(entry: CodeType) -> bool:
    """The backward would repeat such a call with no layer around it. Other libraries' checkpoints are functions."""
    return any(frame.f_globals.get("__name__") in _CHECKPOINTING for frame in frames_within(entry))


def later_uses(frame: FrameType, is_wanted: Callable[[Any], bool]) -> set[Use]:
    """Of the frame's variables that hold such a value."""
    variables = frame.f_locals.items()
    if not (names := [name for name, value in variables if is_wanted(value)]):
        return set()
    unset = frozenset(name for name, value in variables if value is False or value is None)
    return {_later_use(frame.f_code, frame.f_lasti, name, unset) for name in names} - {"none"}


@functools.lru_cache(maxsize=1024)
def _later_use(code: CodeType, offset: int, name: str, unset: frozenset[str]) -> Use:
    """On any path from there, until the variable is assigned. Putting it in a tuple counts as returning it.

    No path enters an `if` on one of the `unset` flags.
    """
    if name in code.co_cellvars + code.co_freevars:
        return "other"
    instructions = list(dis.get_instructions(code))
    places = {own.offset: place for place, own in enumerate(instructions)}
    waiting, seen = [min(place for at, place in places.items() if at > offset)], set()
    use: Use = "none"
    flags = unset.difference(*(_variables_of(own) for own in instructions if own.opname.startswith("STORE_FAST")))
    while waiting:
        if (place := waiting.pop()) in seen or place == len(instructions):
            continue
        seen.add(place)
        own = instructions[place]
        variables = _variables_of(own)
        actions = [word for word in own.opname.split("_") if word in ("LOAD", "STORE", "DELETE")] * (
            "FAST" in own.opname
        )
        action = next((word for word, variable in zip(actions, variables, strict=False) if variable == name), None)
        if action == "LOAD":
            rest = (later.opname for later in instructions[place + 1 :])
            if next(later for later in rest if not later.startswith(("LOAD_FAST", "LOAD_CONST"))) != "BUILD_TUPLE":
                return "other"
            use = "returned"
        elif action is not None:
            continue
        if own.opname.startswith("LOAD_FAST") and own.argval in flags:
            test = next(later for later in instructions[place + 1 :] if later.opname not in ("TO_BOOL", "EXTENDED_ARG"))
            if test.opname in ("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE"):
                waiting.append(places[test.argval])
                continue
        waiting += [places[own.argval]] if own.opcode in dis.hasjrel + dis.hasjabs else []
        waiting += [] if own.opname.startswith(_ENDS) else [place + 1]
    return use


def _variables_of(instruction: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13 one may take two, as STORE_FAST_LOAD_FAST does."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
