"""The offline tuner: `python -m pullback.bench.tune [SHAPE ...]`.

For each shape and attention kernel it compiles other configs in parallel, checks their results against the shipped
one's, and times them in turn. Its ranking informs the tables in the `heuristics.py` of `triton` and of `sm90`.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from pullback.bench.attention import Attention
from pullback.bench.case import TOLERANCE, check_close, first_line
from pullback.bench.timing import device_ms
from pullback.bench.workloads import FULL
from pullback.ops.attention.call import Call, Cotangents, Outputs, empty_gradients, empty_outputs
from pullback.ops.attention.checks import Options, with_options
from pullback.ops.attention.common.batch_axes import axes_of
from pullback.ops.attention.common.head_tiles import tile_widths
from pullback.ops.attention.common.params import Traits, traits_of
from pullback.ops.attention.dispatch import DISPATCHER, run_pass
from pullback.ops.attention.sm90 import backend as sm90
from pullback.ops.attention.sm90 import heuristics as sm90_heuristics
from pullback.ops.attention.triton.heuristics import (
    KERNELS,
    Config,
    Configs,
    Kernel,
    configs_for,
    shared_memory,
    untimed_configs,
)
from pullback.runtime.device import Gpu, current_gpu

SHAPES = {name: workload for name, workload in FULL.items() if isinstance(workload, Attention)} | {
    workload.name: workload
    for size in (32, 64, 96, 128, 256)
    for workload in (
        Attention(f"causal-{size}", (4, 1024 // size, 2048, size), causal=True),
        Attention(f"shared-{size}", (16, 512 // size, 1024, size), bias="shared", key_mask=True),
    )
}


class Trial(NamedTuple):
    shape: str
    kernel: Kernel
    backend: str
    configs: Any  # as that backend takes them
    fill: float = 1.0  # the share of the GPU that sm90's tiles fill

    @property
    def config(self) -> Any:
        return self.configs[self.kernel] if self.backend == "sm90" else getattr(self.configs, self.kernel)


def neighbours(kernel: Kernel, start: Configs, traits: Traits, gpu: Gpu) -> Iterator[Configs]:
    """Configs of `triton` that differ from `start` for this kernel."""
    current = getattr(start, kernel)
    options = [current._replace(stages=stages) for stages in (1, 2, 3, 4)]
    for (stationary, warps), streamed, matrices in itertools.product(
        ((64, 4), (128, 4), (128, 8)), (16, 32, 64, 128), (1, 2, 4) if traits.alike else (1,)
    ):
        # Accumulator registers per thread: the results that stay, and a step's scores.
        qk, v = (sum(tile_widths(size)) for size in (traits.qk_size, traits.v_size))
        width = {"fwd": v, "bwd_dq": qk, "bwd_dkdv": qk + v}[kernel]
        per_column, scores = stationary / (32 * warps), streamed * (1.5 if kernel == "fwd" else 2.5)
        apart = kernel == "bwd_dkdv" and max(qk, v) > 128 and per_column * (width + scores) > 215
        live = per_column * (matrices * (max(qk, v) if apart else width) + scores)
        shape = (streamed, stationary) if kernel == "bwd_dkdv" else (stationary, streamed)
        config = Config(*shape, matrices, warps, 2 if max(qk, v) > 128 else 3, bf16x6=start.bf16x6, apart=apart)
        if live <= 215 and (streamed > 16 or live > 130):
            options.append(config)
        if 60 < live < 125 and streamed > 16:
            options.append(config._replace(registers=128 if warps == 8 or live < 90 else 168))
    for config in options:
        configs = start._replace(**{kernel: config})
        if (
            configs.bwd_dkdv.block_m <= configs.bwd_dq.block_m
            and shared_memory(config, kernel, traits) <= gpu.shared_memory
        ):
            yield configs


@functools.lru_cache(maxsize=1)
def _load(shape: str, device: str) -> tuple[Call, Outputs, Cotangents]:
    x = SHAPES[shape].inputs(torch.device(device))
    x = x._replace(bias=None if x.bias is None else x.bias.detach())
    options = Options(*x.terms(x.mask), x.causal, x.sides, layout=x.layout, dropout=x.dropout)
    call = with_options(Call(x.q.detach(), x.k.detach(), x.v.detach()), options)
    outputs = empty_outputs(call)
    run_pass("forward", call, outputs)
    return call, outputs, Cotangents(outputs.out if x.dout is None else x.dout, None)


def _pass_of(shape: str, kernel: Kernel, device: str) -> tuple[Any, ...]:
    """The arguments of `run_pass`."""
    call, saved, cotangents = _load(shape, device)
    if kernel == "fwd":
        return "forward", call, empty_outputs(call)
    wanted = [place == 1 and SHAPES[shape].bias is not None for place in range(len(call.learned_terms))]
    return "backward", call, saved, cotangents, empty_gradients(call, wanted)


def _launch(trial: Trial, device: str) -> list[Tensor]:
    run_pass(*(arguments := _pass_of(trial.shape, trial.kernel, device)))
    results = arguments[-1]
    if trial.kernel == "fwd":
        return [results.out]
    return [gradient for gradient in (*results[:3], *results.biases, results.table) if gradient is not None]


def measure(trial: Trial, turn: Any, device: str = "cuda") -> float | str:
    """The time of the pass that holds the kernel, or why there is none."""
    launch = functools.partial(_launch, trial, device)
    try:
        expected = launch()
        tolerance = TOLERANCE[torch.float32 if expected[0].dtype == torch.float32 else torch.bfloat16]
        with DISPATCHER.override(trial.backend, config=lambda *_: trial.configs):
            check_close(["a result"] * len(expected), launch(), expected, tolerance)
            with turn:
                return device_ms(launch, repeats=7)
    except Exception as error:  # a config can fail in the compiler, at launch, or in its results
        return first_line(error)


def trials_of(shape: str, searches: bool, device: str = "cuda") -> Iterator[Trial]:
    """For each kernel, the config that `triton` ships comes first."""
    call = _load(shape, device)[0].with_structure()
    traits, gpu = traits_of(call, axes_of(call)), current_gpu()
    shipped = configs_for(traits, gpu)
    start = untimed_configs(traits, gpu) or shipped
    for kernel in KERNELS:
        others = neighbours(kernel, start, traits, gpu) if searches else ()
        yield from (Trial(shape, kernel, "triton", own) for own in dict.fromkeys([shipped, start, *others]))
        operation, _, *tensors = _pass_of(shape, kernel, device)
        if sm90.unsupported(operation, call, *tensors) is None:
            usual = sm90.config(operation, call)
            for config in dict.fromkeys([usual[kernel], *sm90_heuristics.candidates(call, kernel)]):
                yield Trial(shape, kernel, "sm90", usual | {kernel: config}, sm90.fill_of(call, kernel, config))


def _all_trials(shape: str, searches: bool) -> list[Trial]:
    return list(trials_of(shape, searches))


def rankings(finished: Iterable[tuple[Trial, float | str]], top: int) -> Iterator[str]:
    for (shape, kernel), group in itertools.groupby(finished, lambda pair: pair[0][:2]):
        yield "\n  ".join([f"{shape}, {kernel} kernel, in ms for the whole pass:", *_ranking(list(group), top)])


def _ranking(tried: Sequence[tuple[Trial, float | str]], top: int) -> Iterator[str]:
    """The shipped config, then each backend's fastest, then those that failed."""
    (shipped, baseline), *others = tried
    yield f"{baseline if isinstance(baseline, str) else round(baseline, 3)}  triton {shipped.config} (shipped)"
    timed = sorted(((own, ms) for own, ms in others if not isinstance(ms, str)), key=lambda pair: pair[1])
    for backend in ("triton", "sm90"):
        for trial, ms in [pair for pair in timed if pair[0].backend == backend][:top]:
            has_gain = backend == "sm90" and not isinstance(baseline, str)
            gain = f", a gain of {float(baseline) / ms / trial.fill:.2f} when full" if has_gain else ""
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
        by_shape = pool.map(functools.partial(_all_trials, searches=not options.quick), options.shapes or SHAPES)
        trials = list(itertools.chain.from_iterable(by_shape))
        outcomes = pool.map(functools.partial(measure, turn=manager.Lock()), trials)
        for ranking in rankings(zip(trials, tqdm(outcomes, total=len(trials), disable=None), strict=True), options.top):
            tqdm.write(ranking)


if __name__ == "__main__":
    main()
