"""The offline tuner: `python -m pullback.bench.tune [SHAPE ...]`.

For each shape and attention kernel it compiles other configs in parallel, checks their results against the shipped
one's, and times them in turn. Its ranking informs the table in `ops/attention/triton/heuristics.py`.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from pullback.bench.attention import Attention
from pullback.bench.case import check_close, first_line
from pullback.bench.timing import device_ms
from pullback.bench.workloads import FULL
from pullback.ops.attention.call import Call, Cotangents, Outputs, empty_gradients, empty_outputs
from pullback.ops.attention.checks import Options, with_options
from pullback.ops.attention.common.batch_axes import axes_of
from pullback.ops.attention.common.head_tiles import tile_widths
from pullback.ops.attention.common.params import Traits, traits_of
from pullback.ops.attention.dispatch import DISPATCHER, run_pass
from pullback.ops.attention.triton.heuristics import (
    KERNELS,
    Config,
    Configs,
    Kernel,
    configs_for,
    shared_memory,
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
    configs: Configs


def candidates(kernel: Kernel, shipped: Configs, traits: Traits, gpu: Gpu) -> Iterator[Configs]:
    """The shipped configs, and others that differ for this kernel."""
    current = getattr(shipped, kernel)
    options = [current, *(current._replace(stages=stages) for stages in (1, 2, 3, 4))]
    for (stationary, warps), streamed, matrices in itertools.product(
        ((64, 4), (128, 4), (128, 8)), (16, 32, 64, 128), (1, 2, 4) if traits.alike else (1,)
    ):
        # Accumulator registers per thread: the results that stay, and a step's scores.
        width = sum(tile_widths(traits.v_size)) * (2 if kernel == "bwd_dkdv" else 1)
        live = stationary * (matrices * width + streamed * (1.5 if kernel == "fwd" else 2.5)) / (32 * warps)
        config = Config(*((streamed, stationary) if kernel == "bwd_dkdv" else (stationary, streamed)), matrices, warps)
        if live <= 215 and (streamed > 16 or live > 130):
            options.append(config)
        if 60 < live < 125 and streamed > 16:
            options.append(config._replace(registers=128 if warps == 8 or live < 90 else 168))
    for config in dict.fromkeys(options):
        configs = shipped._replace(**{kernel: config})
        if (
            configs.bwd_dkdv.block_m <= configs.bwd_dq.block_m
            and shared_memory(config, kernel, traits) <= gpu.shared_memory
        ):
            yield configs


@functools.lru_cache(maxsize=1)
def _load(shape: str) -> tuple[Call, Outputs, Cotangents]:
    x = SHAPES[shape].inputs(torch.device("cuda"))
    x = x._replace(bias=None if x.bias is None else x.bias.detach())
    options = Options(x.term, x.mask, x.causal, x.sides, layout=x.layout)
    call = with_options(Call(x.q.detach(), x.k.detach(), x.v.detach()), options)
    outputs = empty_outputs(call)
    run_pass("forward", call, outputs)
    return call, outputs, Cotangents(outputs.out if x.dout is None else x.dout, None)


def _launch(trial: Trial) -> list[Tensor]:
    call, saved, cotangents = _load(trial.shape)
    if trial.kernel == "fwd":
        outputs = empty_outputs(call)
        run_pass("forward", call, outputs)
        return [outputs.out]
    gradients = empty_gradients(call, [False] + [True] * (len(call.learned_terms) - 1))
    run_pass("backward", call, saved, cotangents, gradients)
    return [gradient for gradient in (*gradients[:3], *gradients.biases, gradients.table) if gradient is not None]


def _measure(trial: Trial, turn: Any) -> float | str:
    """The time of the pass that holds the kernel, or why there is none."""
    launch = functools.partial(_launch, trial)
    try:
        expected = launch()
        with DISPATCHER.override("triton", config=lambda *_: trial.configs):
            check_close(["a result"] * len(expected), launch(), expected, 2e-2)
            with turn:
                return device_ms(launch, repeats=7)
    except Exception as error:  # a config can fail in the compiler, at launch, or in its results
        return first_line(error)


def trials_of(shape: str) -> list[Trial]:
    call = _load(shape)[0].with_structure()
    traits, gpu = traits_of(call, axes_of(call)), current_gpu()
    shipped = configs_for(traits, gpu)
    return [Trial(shape, kernel, configs) for kernel in KERNELS for configs in candidates(kernel, shipped, traits, gpu)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pullback.bench.tune", description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: all of {', '.join(SHAPES)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--top", type=int, default=5, help="configs to show for each kernel")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"unknown shapes: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")

    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(options.jobs, context) as pool:
        trials = list(itertools.chain.from_iterable(pool.map(trials_of, options.shapes or SHAPES)))
        outcomes = pool.map(functools.partial(_measure, turn=manager.Lock()), trials)
        finished = zip(trials, tqdm(outcomes, total=len(trials), disable=None), strict=True)
        for (shape, kernel), group in itertools.groupby(finished, lambda pair: pair[0][:2]):
            tried = [(getattr(trial.configs, kernel), outcome) for trial, outcome in group]
            tqdm.write(f"{shape}, {kernel} kernel, in ms for the whole pass:\n{_ranking(tried, options.top)}")


def _ranking(tried: Sequence[tuple[Config, float | str]], top: int) -> str:
    """The shipped config, which comes first, then the fastest, then those that failed."""
    fastest = sorted((pair for pair in tried[1:] if not isinstance(pair[1], str)), key=lambda pair: pair[1])[:top]
    failed = [pair for pair in tried[1:] if isinstance(pair[1], str)]
    lines = [f"  {x if isinstance(x, str) else round(x, 3)}  {config}" for config, x in (tried[0], *fastest, *failed)]
    return "\n".join([f"{lines[0]} (shipped)", *lines[1:]])


if __name__ == "__main__":
    main()
