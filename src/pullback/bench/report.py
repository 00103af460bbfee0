"""Results as a Markdown table, or as JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from pullback.bench.case import Result

COLUMNS = ("Workload", "Contender", "Forward, ms", "Step, ms", "Speed-up", "Floor, ms", "Scratch, MiB", "Peak, MiB")


def as_text(results: Sequence[Result], machine: Mapping[str, str]) -> str:
    rows, failures = [], []
    for result in results:
        for m in result.measurements:
            is_ours = m is result.ours
            figures = (
                _figure(m.forward_ms, ".3f"),
                "failed" if m.failure else _figure(m.step_ms, ".3f"),
                _figure(result.speedup_of(m) if is_ours else None, ".2f"),
                _figure(result.floor_ms if is_ours else None, ".3f"),
                _figure(m.scratch_mib, ".0f"),
                _figure(m.peak_mib, ".0f"),
            )
            rows.append((result.workload if is_ours else "", m.name, *figures))
            if m.failure:
                failures.append(f"{result.workload}, {m.name}: {m.failure}")
    legend = "Each result was checked before it was timed. A step is forward and backward, or the one pass named."
    lines = [heading(machine), "", *table(COLUMNS, rows), "", legend, "Speed-up is the best peer's step over ours."]
    if machine.get("gpu") == "none":
        lines.append("With no GPU these times say nothing of the kernels' speed.")
    return "\n".join(lines + failures)


def heading(machine: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.items())


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The first two columns hold names, and the others figures."""
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    rule = ["-" * (width - 1) + "-:"[place > 1] for place, width in enumerate(widths)]
    return [_line(row, widths) for row in (columns, rule, *rows)]


def as_json(results: Sequence[Result], machine: Mapping[str, str]) -> str:
    rows = [{**dataclasses.asdict(result), "speedup": result.speedup_of(result.ours)} for result in results]
    return json.dumps({"machine": machine, "results": rows}, indent=1) + "\n"


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = (
        cell.ljust(w) if place < 2 else cell.rjust(w) for place, (cell, w) in enumerate(zip(cells, widths, strict=True))
    )
    return f"| {' | '.join(padded)} |"
