"""The command line: `pullback bench` and `pullback info`."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from pullback.bench import report
from pullback.bench.machine import default_device, describe_machine
from pullback.bench.run import run_all
from pullback.bench.workloads import FULL, GROUPS, QUICK


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pullback", description="GPU training kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the GPU, and which path will run")
    bench = commands.add_parser("bench", help="check and time the kernels beside their peers")
    quick = ", ".join(QUICK)
    groups = "; ".join(f"{group} ({', '.join(members)})" for group, members in GROUPS.items())
    bench.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"or a group; default: all of {groups}")
    bench.add_argument("--quick", action="store_true", help=f"other, small workloads that need no GPU: {quick}")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="also draw them (.png, .svg or .pdf)")
    bench.add_argument("--jobs", type=int, default=9, help="workloads to compile at once (default: 9)")
    bench.add_argument("--no-peers", action="store_true", help="check and time pullback alone; not with --plot")
    bench.add_argument("--first-calls", action="store_true", help="also time pullback's first calls, which compile")
    options = parser.parse_args(arguments)

    if options.command == "info":
        for name, value in describe_machine().items():
            print(f"{name:<10}{value}")
        return 0
    _check(bench, options)
    return _bench(options)


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Refuse at once what would otherwise fail after minutes of timing."""
    known = [*QUICK] if options.quick else [*GROUPS, *FULL]
    for name in options.workloads:
        if name not in known:
            parser.error(f"unknown workload {name!r}; choose from {', '.join(known)}")
    if not options.quick and not torch.cuda.is_available():
        parser.error("the full benchmark needs a GPU; --quick has small workloads of its own, which run anywhere")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, but got {options.jobs}")
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} must name a file in a folder that exists, but got {path}")
    if options.plot is not None and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, but got {options.plot}")
    if options.plot is not None and options.no_peers:
        parser.error("--plot draws speed-ups over the peers, so it cannot go with --no-peers")
    if options.plot is not None and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")


def _bench(options: argparse.Namespace) -> int:
    known = QUICK if options.quick else FULL
    names = [name for given in options.workloads or known for name in GROUPS.get(given, [given])]
    workloads = [known[name] for name in dict.fromkeys(names)]
    jobs = 1 if options.quick else options.jobs
    results = run_all(workloads, default_device(), jobs, not options.no_peers, options.first_calls)
    machine = describe_machine()
    print(report.as_text(results, machine))
    if options.json is not None:
        options.json.write_text(report.as_json(results, machine))
    if options.plot is not None:
        from pullback.bench.plot import draw

        draw(results, machine, options.plot)
    return 0 if all(result.ours.failure is None for result in results) else 1
