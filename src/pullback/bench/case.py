"""What a family gives the benchmark, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

OURS = "pullback"
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


@dataclass(frozen=True)
class Contender:
    name: str
    forward: Callable[[], object] | None  # None if the workload is a single pass
    step: Callable[[], Sequence[Tensor]]  # forward and backward; returns the results that it allocated
    check: Callable[[], None]  # raises if the results are wrong
    is_peer: bool = True  # False for ours, and for a yardstick that solves an easier problem
    before_step: Callable[[], None] = lambda: None  # it is not timed


@dataclass(frozen=True)
class Case:
    """A workload with its tensors made. Ours is the first contender."""

    contenders: Sequence[Contender]
    flops: float = 0  # the least arithmetic, and the least memory traffic, of a step
    traffic: float = 0
    counts_host_time: bool = False
    shows_memory: bool = True
    recorded: Sequence["Measurement"] = ()  # stand-ins for peers that are not installed


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    def prepare(self, device: torch.device) -> Case: ...


@dataclass
class Measurement:
    name: str
    is_peer: bool
    forward_ms: float | None = None
    step_ms: float | None = None
    scratch_mib: float | None = None  # the peak, beyond the inputs and the step's results
    peak_mib: float | None = None
    failure: str | None = None


@dataclass
class Result:
    workload: str
    measurements: list[Measurement]
    floor_ms: float | None = None

    @property
    def ours(self) -> Measurement:
        return self.measurements[0]

    @property
    def best_peer(self) -> Measurement | None:
        timed = [m for m in self.measurements if m.is_peer and m.step_ms is not None]
        return min(timed, key=lambda m: m.step_ms or 0, default=None)

    def speedup_of(self, measurement: Measurement) -> float | None:
        """The best peer's step over this one's."""
        best = self.best_peer
        return best.step_ms / measurement.step_ms if best and best.step_ms and measurement.step_ms else None


def float_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def single_pass(
    name: str,
    run: Callable[[], Tensor],
    expected: Callable[[], Tensor],
    read: Callable[[Tensor], Tensor] = Tensor.detach,
    tolerance: Mapping[torch.dtype, float] = TOLERANCE,
) -> Contender:
    """`read` turns what `run` returns into the elements that are expected."""

    def check() -> None:
        result, truth = read(run()), expected()
        check_close(["the result"], [result.reshape(truth.shape)], [truth], tolerance[result.dtype])

    return Contender(name, None, lambda: [run()], check, is_peer=name != OURS)


def check_close(names: Sequence[str], results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Every element must lie within `tolerance` of the largest expected one. NaN fails."""
    for name, result, truth in zip(names, results, expected, strict=True):
        error = float((result.detach().float() - truth.float()).abs().max() / truth.abs().max())
        if not error <= tolerance:
            raise ArithmeticError(f"{name} is wrong by {error:.2g} of its largest element")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
