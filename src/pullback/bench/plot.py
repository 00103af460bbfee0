"""Results as a bar chart, with a bar for each clock."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from pullback.bench.case import CLOCKS, Result

COLOURS = {"python": "#2a6fb0", "gpu": "#9db8d2"}


def draw(results: Sequence[Result], machine: Mapping[str, str], path: Path) -> None:
    rows = [result for result in results if result.speedups]
    clocks = [clock for clock in CLOCKS if any(clock in result.speedups for result in rows)]
    figure = Figure(figsize=(7.5, 1.5 + (0.12 + 0.22 * len(clocks)) * len(rows)), layout="constrained")
    axes = figure.subplots()
    for number, clock in enumerate(clocks):
        height = 0.8 / len(clocks)
        places, speedups, labels = [], [], []
        for place, result in enumerate(rows):
            if clock in result.speedups and (peer := result.best_peer(clock)):
                places.append(place - 0.4 + (number + 0.5) * height)
                speedups.append(result.speedups[clock])
                labels.append(f"{speedups[-1]:.2f}x {peer.name.partition(',')[0]}")
        bars = axes.barh(places, speedups, height, color=COLOURS[clock], label=f"{CLOCKS[clock]} clock")
        for label, speedup in zip(axes.bar_label(bars, labels, padding=4), speedups, strict=True):
            label.set_color("black" if speedup >= 1 else "#c4552d")
    axes.set_yticks(range(len(rows)), [result.workload for result in rows])
    if clocks:
        figure.legend(loc="outside lower center", ncols=len(clocks), frameon=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up over the best peer")
    axes.set_title(f"{'CPU' if machine['gpu'] == 'none' else machine['gpu']}, torch {machine['torch']}", fontsize=10)
    figure.savefig(path, dpi=130)
