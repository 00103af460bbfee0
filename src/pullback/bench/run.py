"""Run workloads. Peers compile for minutes, so workloads do that in parallel processes, and are then timed in turn."""

import dataclasses
import itertools
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from pullback.bench import timing
from pullback.bench.case import OURS, Measurement, Result, Workload, first_line
from pullback.bench.contest import Contest, release


def run_all(
    workloads: Sequence[Workload], device: torch.device, jobs: int, with_peers: bool = True, first_calls: bool = False
) -> list[Result]:
    results = []
    with tqdm(total=len(workloads), unit="workload", leave=False, disable=None) as progress:
        for group in _groups(workloads, 1 if first_calls else jobs):
            progress.set_description(", ".join(workload.name for workload in group))
            # The profiler would slow the launches of all later workloads in this process.
            if jobs == 1 and not first_calls and not (_is_profiled(group[0]) and device.type == "cuda"):
                results.append(_run(group[0], device, with_peers, False, threading.Barrier(1), threading.Lock()))
                progress.update()
            else:
                results += _in_processes(group, progress.update, device, with_peers, first_calls)
    return results


def _groups(workloads: Sequence[Workload], jobs: int) -> Iterator[Sequence[Workload]]:
    for is_alone, neighbours in itertools.groupby(workloads, lambda workload: getattr(workload, "runs_alone", False)):
        own, size = list(neighbours), 1 if is_alone else jobs
        yield from (own[start : start + size] for start in range(0, len(own), size))


def _is_profiled(workload: Workload) -> bool:
    return getattr(workload, "profiled", False)


def _in_processes(
    group: Sequence[Workload], on_done: Callable[[], object], device: torch.device, with_peers: bool, first_calls: bool
) -> list[Result]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as empty,
        context.Manager() as manager,
        ProcessPoolExecutor(len(group), context, _use_triton_cache, (empty if first_calls else None,)) as pool,
    ):
        all_compiled, turn = manager.Barrier(len(group)), manager.Lock()
        futures = [pool.submit(_run, own, device, with_peers, first_calls, all_compiled, turn) for own in group]
        for future in futures:
            future.add_done_callback(lambda _: on_done())
        return [_result_of(*pair) for pair in zip(group, futures, strict=True)]


def _use_triton_cache(folder: str | None) -> None:
    if folder is not None:
        os.environ["TRITON_CACHE_DIR"] = folder


def _result_of(workload: Workload, future: Future[Result]) -> Result:
    """A process that dies takes the rest of its group along, but not the results so far."""
    try:
        return future.result()
    except Exception as error:
        return _failed(workload, error)


def _failed(workload: Workload, error: Exception) -> Result:
    return Result(workload.name, [Measurement(OURS, is_peer=False, failure=first_line(error))])


def _run(
    workload: Workload, device: torch.device, with_peers: bool, first_calls: bool, all_compiled: Any, turn: Any
) -> Result:
    """From `all_compiled` on, a process does nothing outside its `turn`."""
    try:
        case = workload.prepare(device)
        if not with_peers:
            case = dataclasses.replace(case, contenders=case.contenders[:1], recorded=())
        contest = Contest(case, device)
        if first_calls:
            contest.time_first_calls()
        if case.compile is None:
            contest.check()
        else:
            contest.compile(case.compile)
    except Exception as error:
        return _failed(workload, error)
    finally:
        all_compiled.wait()
    with turn:
        if case.compile is not None:
            contest.check()
        contest.time_from_python()
        floor = None
        if device.type == "cuda":
            contest.measure_gpu(timing.kernels_ms if _is_profiled(workload) else timing.device_ms)
            floor = timing.floor_ms(case.flops, case.traffic) if case.traffic > 0 else None
        result = Result(workload.name, [*contest.measurements, *case.recorded], floor)
        del case, contest
        release(device)
    return result
