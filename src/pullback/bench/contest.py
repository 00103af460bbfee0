"""Check one workload's contenders, and time them on both clocks."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

from pullback.bench import timing
from pullback.bench.case import Case, Clock, Contender, Measurement, first_line


class Contest:
    """A contender that fails takes no further part, and its measurement says why."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._device = case, device
        self.measurements = [Measurement(contender.name, contender.is_peer) for contender in case.contenders]

    def time_first_calls(self) -> None:
        ours, measurement = self._case.contenders[0], self.measurements[0]
        with _attempt(ours, measurement):
            if ours.forward is not None:
                measurement.first_forward_s = timing.loop_seconds(ours.forward, self._device, 1, _nothing)
            measurement.first_step_s = timing.loop_seconds(ours.step, self._device, 1, ours.before_step)

    def compile(self, compile: Callable[[], None]) -> None:
        # Beside other workloads it may run out of memory. Any fault of its own shows again in the check or the step.
        with contextlib.suppress(Exception):
            compile()
        release(self._device)

    def check(self) -> None:
        for contender, measurement in self._running():
            with _attempt(contender, measurement):
                contender.check()
            release(self._device)
        self._case.after_checks()
        release(self._device)

    def time_from_python(self) -> None:
        """Contenders alternate, so that a slow spell of the host's falls on all of them. Each keeps its best round."""
        loops = []
        for contender, measurement in self._running():
            for call, before, times in _passes(contender, measurement):
                with _attempt(contender, measurement):
                    seconds = min(timing.loop_seconds(call, self._device, 1, before) for _ in range(2))
                    steps = timing.steps_for(seconds, self._device)
                    loops.append((steps * seconds, contender, measurement, call, steps, before, times))
        for _ in range(timing.rounds_for(min(loop[0] for loop in loops), self._device) if loops else 0):
            for _, contender, measurement, call, steps, before, times in loops:
                if measurement.failure is None:
                    with _attempt(contender, measurement):
                        ms = 1e3 * timing.loop_seconds(call, self._device, steps, before) / self._case.calls
                        times["python"] = min(ms, times.get("python", ms))
        for measurement in self.measurements:
            if measurement.failure is not None:
                measurement.forward_ms, measurement.step_ms = {}, {}

    def measure_gpu(self, clock: Callable[..., float]) -> None:
        """Memory, and time by `clock`."""
        for contender, measurement in self._running():
            with _attempt(contender, measurement):
                if self._case.shows_memory:
                    contender.before_step()
                    measurement.scratch_mib, measurement.peak_mib = timing.memory_mib(contender.step)
                for call, before, times in _passes(contender, measurement):
                    times["gpu"] = clock(call, before=before) / self._case.calls
            release(self._device)

    def _running(self) -> list[tuple[Contender, Measurement]]:
        return [pair for pair in zip(self._case.contenders, self.measurements, strict=True) if pair[1].failure is None]


def _passes(
    contender: Contender, measurement: Measurement
) -> Iterator[tuple[Callable[[], object], Callable[[], None], dict[Clock, float]]]:
    """What to time, what goes before it, and where its times belong."""
    if contender.forward is not None:
        yield contender.forward, _nothing, measurement.forward_ms
    yield contender.step, contender.before_step, measurement.step_ms


def _nothing() -> None:
    pass


@contextlib.contextmanager
def _attempt(contender: Contender, measurement: Measurement) -> Iterator[None]:
    """Under the contender's settings. It may refuse a workload, or run out of memory, in any way."""
    try:
        with contender.settings():
            yield
    except Exception as error:
        measurement.failure = first_line(error)


def release(device: torch.device) -> None:
    """Other processes share the GPU's memory."""
    if device.type == "cuda":
        gc.collect()
        with contextlib.suppress(RuntimeError):  # a contender that failed may have left the context unusable
            torch.cuda.empty_cache()
