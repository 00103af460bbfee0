"""For each shape and kernel, compile other configs in parallel, check them against the shipped one, and time them.

The ranking informs each backend's `heuristics.py`.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from pullback.bench.case import TOLERANCE, check_close, first_line
from pullback.bench.timing import Replays, device_ms
from pullback.bench.tune import attention, conv
from pullback.bench.tune.trial import Trial

SHAPES = [*attention.SHAPES, *conv.SHAPES]


def _family_of(shape: str) -> Any:
    return attention if shape in attention.SHAPES else conv


def trials_of(shape: str, searches: bool, device: str = "cuda") -> list[Trial]:
    return list(_family_of(shape).trials_of(shape, searches, device))


def replayed_ms(launch: Callable[[], object]) -> float:
    """As a graph, because launches with no plan can take the host longer than `device_ms` hides."""
    return device_ms(functools.partial(Replays().replay, launch), repeats=7)


def measure(trial: Trial, turn: Any, device: str = "cuda") -> float | str:
    """The time of the pass that holds the kernel, or why there is none."""
    family = _family_of(trial.shape)
    launch = functools.partial(family.launch, trial, device)
    try:
        expected = launch()
        tolerance = TOLERANCE[torch.float32 if expected[0].dtype == torch.float32 else torch.bfloat16]
        with family.override(trial):
            check_close(["a result"] * len(expected), launch(), expected, tolerance)
            with turn:
                return replayed_ms(launch)
    except Exception as error:  # a config can fail in the compiler, at launch, or in its results
        return first_line(error)


def rankings(finished: Iterable[tuple[Trial, float | str]], top: int) -> Iterator[str]:
    for (shape, kernel), group in itertools.groupby(finished, lambda pair: pair[0][:2]):
        yield "\n  ".join([f"{shape}, {kernel}, in ms for the whole pass:", *_ranking(list(group), top)])


def _ranking(tried: Sequence[tuple[Trial, float | str]], top: int) -> Iterator[str]:
    """The shipped config, then each backend's fastest, then those that failed."""
    (shipped, baseline), *others = tried
    yield f"{baseline if isinstance(baseline, str) else round(baseline, 3)}  triton {shipped.config} (shipped)"
    timed = sorted(((own, ms) for own, ms in others if not isinstance(ms, str)), key=lambda pair: pair[1])
    for backend in ("triton", "sm90"):
        for trial, ms in [pair for pair in timed if pair[0].backend == backend][:top]:
            gain = ""
            if trial.fill is not None and not isinstance(baseline, str):
                gain = f", a gain of {baseline / ms / trial.fill:.2f} when full"
            yield f"{round(ms, 3)}  {backend} {trial.config}{gain}"
    yield from (f"{failure}  {own.backend} {own.config}" for own, failure in others if isinstance(failure, str))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pullback.bench.tune", description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: all of {', '.join(SHAPES)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--top", type=int, default=5, help="configs to show for each kernel and backend")
    parser.add_argument("--quick", action="store_true", help="only the configs that the heuristics list")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"unknown shapes: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")

    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(options.jobs, context) as pool:
        by_shape = pool.map(functools.partial(trials_of, searches=not options.quick), options.shapes or SHAPES)
        trials = list(itertools.chain.from_iterable(by_shape))
        outcomes = pool.map(functools.partial(measure, turn=manager.Lock()), trials)
        for ranking in rankings(zip(trials, tqdm(outcomes, total=len(trials), disable=None), strict=True), options.top):
            tqdm.write(ranking)
