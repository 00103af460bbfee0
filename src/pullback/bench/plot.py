"""Results as a bar chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from pullback.bench.case import Result


def draw(results: Sequence[Result], machine: Mapping[str, str], path: Path) -> None:
    rows = [(result, speedup) for result in results if (speedup := result.speedup_of(result.ours)) is not None]
    figure = Figure(figsize=(7.5, 1.2 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if speedup >= 1 else "#c4552d" for _, speedup in rows]
    bars = axes.barh([result.workload for result, _ in rows], [speedup for _, speedup in rows], color=colours)
    labels = [f"{speedup:.2f}x {peer.name.partition(',')[0]}" for result, speedup in rows if (peer := result.best_peer)]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up over the best peer")
    axes.set_title(f"{'CPU' if machine['gpu'] == 'none' else machine['gpu']}, torch {machine['torch']}", fontsize=10)
    figure.savefig(path, dpi=130)
