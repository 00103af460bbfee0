"""Results as a Markdown table, or as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence

from pullback.bench.case import CLOCKS, Clock, Measurement, Result
from pullback.bench.workloads import GROUPS

LEGEND = (
    "Each result was checked before it was timed. A step is forward and backward, or the one pass named.",
    "Python is wall time in a plain loop, and GPU the device's time alone. Speed-up is the best peer's step over ours.",
)


def as_text(results: Sequence[Result], machine: Mapping[str, str]) -> str:
    rows = [_cells(result, m) for result in results for m in result.measurements]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [heading(machine), "", *table(columns, [[row[column] for column in columns] for row in rows]), ""]
    for group, means in geometric_means(results).items():
        figures = (f"{CLOCKS[clock]} {mean:.2f} over {count}" for clock, (mean, count) in means.items())
        lines.append(f"Geometric mean of the speed-ups in {group}, of {len(GROUPS[group])} rows: {'; '.join(figures)}.")
    lines += LEGEND
    if machine.get("gpu") == "none":
        lines.append("With no GPU these times say nothing of the kernels' speed.")
    lines += [f"{own.workload}, {m.name}: {m.failure}" for own in results for m in own.measurements if m.failure]
    return "\n".join(lines)


def _cells(result: Result, m: Measurement) -> dict[str, str]:
    is_ours = m is result.ours
    cells = {"Workload": result.workload if is_ours else "", "Contender": m.name}
    for clock, title in CLOCKS.items():
        has_failed = m.failure and clock not in m.step_ms and (clock == "python" or m.step_ms)
        cells[f"{title} forward, ms"] = _figure(m.forward_ms.get(clock), ".3f")
        cells[f"{title} step, ms"] = "failed" if has_failed else _figure(m.step_ms.get(clock), ".3f")
        cells[f"{title} speed-up"] = _figure(result.speedups.get(clock) if is_ours else None, ".2f")
    return cells | {
        "Floor, ms": _figure(result.floor_ms if is_ours else None, ".3f"),
        "Scratch, MiB": _figure(m.scratch_mib, ".0f"),
        "Peak, MiB": _figure(m.peak_mib, ".0f"),
        "First forward, s": _figure(m.first_forward_s, ".2f"),
        "First step, s": _figure(m.first_step_s, ".2f"),
    }


def geometric_means(results: Sequence[Result]) -> dict[str, dict[Clock, tuple[float, int]]]:
    """By group and clock, with the count of rows that each is over. It takes two."""
    means: dict[str, dict[Clock, tuple[float, int]]] = {}
    for group, names in GROUPS.items():
        for clock in CLOCKS:
            speedups = [own.speedups[clock] for own in results if own.workload in names and clock in own.speedups]
            if len(speedups) > 1:
                means.setdefault(group, {})[clock] = statistics.geometric_mean(speedups), len(speedups)
    return means


def heading(machine: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.items())


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The first two columns hold names, and the others figures."""
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    rule = ["-" * (width - 1) + "-:"[place > 1] for place, width in enumerate(widths)]
    return [_line(row, widths) for row in (columns, rule, *rows)]


def as_json(results: Sequence[Result], machine: Mapping[str, str]) -> str:
    rows = [{**dataclasses.asdict(result), "speedup": result.speedups} for result in results]
    means = {
        group: {clock: {"speedup": mean, "rows": count} for clock, (mean, count) in own.items()}
        for group, own in geometric_means(results).items()
    }
    return json.dumps({"machine": machine, "results": rows, "geometric_means": means}, indent=1) + "\n"


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = (
        cell.ljust(w) if place < 2 else cell.rjust(w) for place, (cell, w) in enumerate(zip(cells, widths, strict=True))
    )
    return f"| {' | '.join(padded)} |"
