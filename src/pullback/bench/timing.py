"""Clocks, peak memory, and the ceilings that floors are worked out from."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MIB = 2**20
# Cycles for which the GPU spins before each timed call, so that the host has queued all of the call by then.
HEAD_START = 10_000_000


def device_ms(call: Callable[[], object], repeats: int = 25, before: Callable[[], None] = lambda: None) -> float:
    """The median GPU time, with L2 flushed and the host's launch time hidden."""
    flush = torch.empty(256 * MIB, dtype=torch.int8, device="cuda")
    spans = []
    call()
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before()
        torch.cuda._sleep(HEAD_START)
        flush.zero_()
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in spans))


def wall_ms(
    call: Callable[[], object], device: torch.device, repeats: int = 7, before: Callable[[], None] = lambda: None
) -> float:
    """The median time on the host's clock."""
    times = []
    for _ in range(repeats + 1):
        before()
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


class Replays:
    """Calls captured as CUDA graphs at their first use. Only the latest is kept, for each holds a step's memory."""

    def __init__(self) -> None:
        self._graphs: dict[Callable[[], object], torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream()  # autograd remembers the warm-up's stream, so the capture shares it

    def of(self, call: Callable[[], object]) -> Callable[[], tuple[()]]:
        def replay() -> tuple[()]:
            if call not in self._graphs:
                self._graphs.clear()
                torch.cuda.empty_cache()
                torch.cuda.synchronize()
                with torch.cuda.stream(self._stream):
                    call()
                self._graphs[call] = torch.cuda.CUDAGraph()
                # transformers builds other masks during a capture, whose kernels are loaded then.
                with torch.cuda.graph(self._graphs[call], stream=self._stream, capture_error_mode="relaxed"):
                    call()
            self._graphs[call].replay()
            return ()

        return replay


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
