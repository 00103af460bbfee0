"""Triangle attention's GPU time per score at each length: `python -m pullback.bench.lengths PLOT`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from pullback.bench import timing
from pullback.bench.case import Measurement
from pullback.bench.contest import Contest
from pullback.bench.workloads import triangle


def measure(length: int, device: torch.device) -> list[Measurement]:
    contest = Contest(triangle(length).prepare(device), device)
    contest.check()
    contest.measure_gpu(timing.device_ms)
    return contest.measurements


def per_score(lengths: Sequence[int], device: torch.device) -> dict[str, dict[int, float]]:
    """Picoseconds of a step, by contender and length. A peer may fail at some lengths."""
    times: dict[str, dict[int, float]] = {}
    for length in tqdm(lengths, unit="length", disable=None):
        batch, heads, _, _ = triangle(length).shape
        ours, *_ = measurements = measure(length, device)
        if ours.failure is not None:
            raise RuntimeError(f"at length {length}, {ours.failure}")
        for own in (own for own in measurements if own.failure is None):
            times.setdefault(own.name, {})[length] = 1e9 * own.step_ms["gpu"] / (batch * heads * length**2)
    return times


def draw(times: dict[str, dict[int, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, own in times.items():
        axes.plot(list(own), list(own.values()), ".-", label=name)
    axes.set(xlabel="Length", ylabel="Step, ps per score", yscale="log", title=title)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pullback.bench.lengths", description=__doc__)
    parser.add_argument("plot", type=Path, metavar="PLOT", help="a .png, .svg or .pdf file to write")
    parser.add_argument("--step", type=int, default=7, help="between lengths, from 128 to 1,024 (default: 7)")
    options = parser.parse_args()
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        parser.error(f"PLOT must be a .png, .svg or .pdf file in a folder that exists, but got {options.plot}")
    if options.step < 1:
        parser.error(f"--step must be at least 1, but got {options.step}")
    if not torch.cuda.is_available():
        parser.error("timing needs a GPU")
    draw(per_score(range(128, 1025, options.step), torch.device("cuda")), torch.cuda.get_device_name(), options.plot)


if __name__ == "__main__":
    main()
