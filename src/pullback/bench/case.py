"""What a family gives the benchmark, and what comes back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

OURS = "pullback"
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}

Clock = Literal["python", "gpu"]
CLOCKS: dict[Clock, str] = {"python": "Python", "gpu": "GPU"}
Settings = Callable[[], AbstractContextManager[object]]
CUDNN_SEARCHES: Settings = functools.partial(torch.backends.cudnn.flags, enabled=True, benchmark=True)


@dataclass(frozen=True)
class Contender:
    name: str
    forward: Callable[[], object] | None  # None if the workload is a single pass
    step: Callable[[], Sequence[Tensor]]  # forward and backward; returns the results that it allocated
    check: Callable[[], None]  # raises if the results are wrong
    is_peer: bool = True  # False for ours, and for a yardstick that solves an easier problem
    before_step: Callable[[], None] = lambda: None  # once for each step, maybe many steps ahead; it is not timed
    settings: Settings = nullcontext  # what a program would set once, so entering it is not timed


@dataclass(frozen=True)
class Case:
    """A workload with its tensors made. Ours is the first contender."""

    contenders: Sequence[Contender]
    flops: float = 0  # the least arithmetic, and the least memory traffic, of a step
    traffic: float = 0
    calls: int = 1  # in a forward or a step; times are given for one
    shows_memory: bool = True
    recorded: Sequence["Measurement"] = ()  # stand-ins for peers that are not installed
    # With this, nothing else of the case runs beside other workloads: its checks wait to have the GPU to themselves.
    compile: Callable[[], None] | None = None
    after_checks: Callable[[], None] = lambda: None  # frees what only they need


class Workload(Protocol):
    """One may also set `runs_alone`, or `profiled` if its host falls behind the GPU or waits for it within a step."""

    @property
    def name(self) -> str: ...

    def prepare(self, device: torch.device) -> Case: ...


@dataclass
class Measurement:
    name: str
    is_peer: bool
    forward_ms: dict[Clock, float] = field(default_factory=dict)
    step_ms: dict[Clock, float] = field(default_factory=dict)
    scratch_mib: float | None = None  # the peak, beyond the inputs and the step's results
    peak_mib: float | None = None
    first_forward_s: float | None = None  # with an empty Triton cache
    first_step_s: float | None = None  # after that forward
    failure: str | None = None


@dataclass
class Result:
    workload: str
    measurements: list[Measurement]
    floor_ms: float | None = None

    @property
    def ours(self) -> Measurement:
        return self.measurements[0]

    def best_peer(self, clock: Clock) -> Measurement | None:
        timed = [m for m in self.measurements if m.is_peer and clock in m.step_ms]
        return min(timed, key=lambda m: m.step_ms[clock], default=None)

    @property
    def speedups(self) -> dict[Clock, float]:
        """The best peer's step over ours. The best may be another one on each clock."""
        return {
            clock: peer.step_ms[clock] / ms
            for clock, ms in self.ours.step_ms.items()
            if (peer := self.best_peer(clock))
        }


def float_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def single_pass(
    name: str,
    run: Callable[[], Tensor],
    expected: Callable[[], Tensor],
    read: Callable[[Tensor], Tensor] = Tensor.detach,
    tolerance: Mapping[torch.dtype, float] = TOLERANCE,
    settings: Settings = nullcontext,
) -> Contender:
    """`read` turns what `run` returns into the elements that are expected."""

    def check() -> None:
        result, truth = read(run()), expected()
        check_close(["the result"], [result.reshape(truth.shape)], [truth], tolerance[result.dtype])

    return Contender(name, None, lambda: [run()], check, is_peer=name != OURS, settings=settings)


def check_close(names: Sequence[str], results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Every element must lie within `tolerance` of the largest expected one. NaN fails."""
    for name, result, truth in zip(names, results, expected, strict=True):
        error = float((result.detach().float() - truth.float()).abs().max() / truth.abs().max())
        if not error <= tolerance:
            raise ArithmeticError(f"{name} is wrong by {error:.2g} of its largest element")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
