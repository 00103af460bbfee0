"""Clocks, peak memory, and the ceilings that floors are worked out from."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.runtime._torch_compat import keep_gpu_busy

MIB = 2**20
# Cycles for which the GPU spins before each timed call, so that the host has queued all of the call by then.
HEAD_START = 10_000_000
ROUND_SECONDS = 0.05  # what a round of the Python clock aims at
STEPS = 8, 50  # the fewest and the most in a round
ROUNDS = 5, 20


def device_ms(call: Callable[[], object], repeats: int = 25, before: Callable[[], None] = lambda: None) -> float:
    """The median GPU time, with L2 flushed and the host's launch time hidden."""
    flush = torch.empty(256 * MIB, dtype=torch.int8, device="cuda")
    spans = []
    call()
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before()
        keep_gpu_busy(HEAD_START)
        flush.zero_()
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in spans))


def kernels_ms(call: Callable[[], object], repeats: int = 3, before: Callable[[], None] = lambda: None) -> float:
    """The mean time for which a call's kernels and copies run, however long the GPU waits between them.

    The profiler stays attached to the process, and slows its launches from then on.
    """
    for _ in range(repeats):
        before()
    torch.cuda.synchronize()
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    # The raw events, because `function_events` takes seconds to build a tree of a model's.
    recorded: Any = profile.kineto_results
    spans = [
        event.duration_ns()
        for event in recorded.events()
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]
    if not spans:
        raise RuntimeError("torch's profiler saw no kernels, so there is no GPU time")
    return float(sum(spans)) / repeats / 1e6


def loop_seconds(call: Callable[[], object], device: torch.device, steps: int, before: Callable[[], None]) -> float:
    """The wall time of a step in a plain loop, which waits for the GPU only at its end."""
    for _ in range(steps):
        before()
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def steps_for(seconds: float, device: torch.device) -> int:
    """In a round, for a step of about that long. A CPU has no queue to fill, so one will do."""
    return _within(STEPS, ROUND_SECONDS / seconds) if device.type == "cuda" else 1


def rounds_for(seconds: float, device: torch.device) -> int:
    """For rounds of about that long. Short ones catch more of the host's noise, and more of them cost little."""
    return _within(ROUNDS, ROUNDS[0] * ROUND_SECONDS / seconds) if device.type == "cuda" else ROUNDS[0]


def _within(bounds: tuple[int, int], count: float) -> int:
    return min(max(bounds[0], round(count)), bounds[1])


class Replays:
    """Calls captured as CUDA graphs. Only the latest is kept, for each holds a step's memory."""

    def __init__(self) -> None:
        self._graphs: dict[Callable[[], object], torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream()  # autograd remembers the warm-up's stream, so the capture shares it

    def capture(self, call: Callable[[], object]) -> None:
        if call in self._graphs:
            return
        torch.cuda.synchronize()
        self._graphs.clear()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            call()
        graph = torch.cuda.CUDAGraph()
        # transformers builds other masks during a capture, whose kernels are loaded then.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="relaxed"):
            call()
        graph.replay()  # the first one uploads it
        self._graphs[call] = graph

    def replay(self, call: Callable[[], object]) -> tuple[()]:
        self.capture(call)
        self._graphs[call].replay()
        return ()


def memory_mib(step: Callable[[], Sequence[Tensor]]) -> tuple[float, float]:
    """A step's peak beyond what was there before and what it returns, and its whole peak."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    returned = sum(result.nbytes for result in step())
    peak = torch.cuda.max_memory_allocated()
    return (peak - before - returned) / MIB, peak / MIB


def floor_ms(flops: float, traffic: float) -> float:
    flops_per_ms, bytes_per_ms = _ceilings()
    return max(flops / flops_per_ms, traffic / bytes_per_ms)


@functools.cache
def _ceilings() -> tuple[float, float]:
    size = 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    source = torch.randn(128 * MIB, device="cuda")
    return 2 * size**3 / device_ms(lambda: matrix @ matrix, 5), 2 * source.nbytes / device_ms(source.clone, 5)
