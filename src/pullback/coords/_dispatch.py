"""Which backend runs a copy."""

from torch import Tensor

from pullback.coords import _reference
from pullback.coords._copy import Copy
from pullback.runtime.dispatch import PYTORCH, Dispatcher, Route
from pullback.runtime.ops import needs_gradient
from pullback.runtime.plan import opaque

DISPATCHER = Dispatcher("coords", {"triton": "pullback.coords._triton.backend"}, _reference)


def run_copy(source: Tensor, target: Tensor, call: Copy) -> None:
    """Neither tensor is empty. A target that accumulates has an `accumulator_dtype`."""
    choice = DISPATCHER.choose("copy", source, call.accumulates)
    if choice.backend == PYTORCH:
        opaque(choice.run, source, target, call)
    else:
        choice.run(source, target, call)


def explain_copies(source: Tensor, result_size: int, *passes: tuple[str, bool]) -> list[Route]:
    """`passes` has the name of a copy and whether it accumulates, and then the same for its gradient."""
    if source.numel() == 0 or result_size == 0:
        return []
    needed = passes if needs_gradient(source) else passes[:1]
    return [DISPATCHER.explain("copy", source, accumulates)._replace(operation=name) for name, accumulates in needed]
