"""What small calls cost the host: `python -m pullback.bench.calls [WORKLOAD ...]`.

Each contender of each quick workload gets a new process and an empty Triton cache, so its first call compiles.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from pullback.bench import report
from pullback.bench.machine import default_device, describe_machine
from pullback.bench.workloads import QUICK

WARM_CALLS = 200
COLUMNS = ("Workload", "Contender", "First forward, s", "Then a step, s", "Warm forward, µs", "Warm step, µs")


def host_seconds(call: Callable[[], object]) -> float:
    """Until `call` returns. The GPU starts idle, so a full queue never holds the host up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str, is_ours: bool) -> tuple[str, ...]:
    """A row of the table. The other contender is the workload's first peer."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        ours, *others = QUICK[name].prepare(default_device()).contenders
        contender = ours if is_ours else next(other for other in others if other.is_peer)
        calls = contender.forward, contender.step
        first = ["" if call is None else f"{host_seconds(call):.2f}" for call in calls]
        contender.check()
        warm = [
            "" if call is None else f"{1e6 * statistics.median(host_seconds(call) for _ in range(WARM_CALLS)):.0f}"
            for call in calls
        ]
    return name if is_ours else "", contender.name, *first, *warm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pullback.bench.calls", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(QUICK)}")
    names = parser.parse_args().workloads or list(QUICK)
    if unknown := set(names) - set(QUICK):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    rows = []
    for name in names:
        for is_ours in (True, False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(measure, name, is_ours).result())
    print(report.heading(describe_machine()), "", *report.table(COLUMNS, rows), sep="\n")
    if not torch.cuda.is_available():
        print("\nWith no GPU, these times include all the work.")


if __name__ == "__main__":
    main()
