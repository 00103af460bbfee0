"""Check every contender, then time it. Peers compile for minutes, so workloads do that in parallel processes."""

import contextlib
import dataclasses
import gc
import itertools
import multiprocessing
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from pullback.bench import timing
from pullback.bench.case import OURS, Case, Contender, Measurement, Result, Workload, first_line


def run_all(workloads: Sequence[Workload], device: torch.device, jobs: int, with_peers: bool = True) -> list[Result]:
    results = []
    with tqdm(total=len(workloads), unit="workload", leave=False, disable=None) as progress:
        for group in _groups(workloads, jobs):
            progress.set_description(", ".join(workload.name for workload in group))
            if jobs == 1:
                results.append(_run(group[0], device, with_peers, threading.Barrier(1), threading.Lock()))
                progress.update()
                continue
            context = multiprocessing.get_context("spawn")
            with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
                all_compiled, turn = manager.Barrier(len(group)), manager.Lock()
                futures = [pool.submit(_run, workload, device, with_peers, all_compiled, turn) for workload in group]
                for future in futures:
                    future.add_done_callback(lambda _: progress.update())
                results += [future.result() for future in futures]
    return results


def _groups(workloads: Sequence[Workload], jobs: int) -> Iterator[Sequence[Workload]]:
    for is_alone, neighbours in itertools.groupby(workloads, lambda workload: getattr(workload, "runs_alone", False)):
        own, size = list(neighbours), 1 if is_alone else jobs
        yield from (own[start : start + size] for start in range(0, len(own), size))


def _run(workload: Workload, device: torch.device, with_peers: bool, all_compiled: Any, turn: Any) -> Result:
    try:
        case = workload.prepare(device)
        if not with_peers:
            case = dataclasses.replace(case, contenders=case.contenders[:1], recorded=())
        measurements = [Measurement(contender.name, contender.is_peer) for contender in case.contenders]
        for contender, measurement in zip(case.contenders, measurements, strict=True):
            with _noting_failure(measurement, device):
                contender.check()
    except Exception as error:
        return Result(workload.name, [Measurement(OURS, is_peer=False, failure=first_line(error))])
    finally:
        all_compiled.wait()
    with turn:
        for contender, measurement in zip(case.contenders, measurements, strict=True):
            if measurement.failure is None:
                with _noting_failure(measurement, device):
                    _measure(case, contender, measurement, device)
        has_floor = device.type == "cuda" and case.traffic > 0
        floor = timing.floor_ms(case.flops, case.traffic) if has_floor else None
        measurements += case.recorded
        del case, contender
        _release(device)
    return Result(workload.name, measurements, floor)


def _measure(case: Case, contender: Contender, measurement: Measurement, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    measurement.forward_ms, measurement.step_ms = (
        None
        if call is None
        else timing.device_ms(call, before=contender.before_step)
        if on_gpu and not case.counts_host_time
        else timing.wall_ms(call, device, before=contender.before_step)
        for call in (contender.forward, contender.step)
    )
    if on_gpu and case.shows_memory:
        contender.before_step()
        measurement.scratch_mib, measurement.peak_mib = timing.memory_mib(contender.step)


@contextlib.contextmanager
def _noting_failure(measurement: Measurement, device: torch.device) -> Iterator[None]:
    """A contender may refuse a workload, or run out of memory, in any way. The report says how."""
    try:
        yield
    except Exception as error:
        measurement.failure = first_line(error)
    _release(device)


def _release(device: torch.device) -> None:
    """Other processes share the GPU's memory."""
    if device.type == "cuda":
        gc.collect()
        with contextlib.suppress(RuntimeError):  # a contender that failed may have left the context unusable
            torch.cuda.empty_cache()
