"""Attention's trials: the configs of `triton`'s kernels, and of `sm90`'s."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pullback import BlockLayout, BlockSelection
from pullback.bench.attention import Attention
from pullback.bench.tune.trial import Trial
from pullback.bench.workloads import FULL
from pullback.ops.attention.call import Call, Cotangents, Outputs, empty_gradients, empty_outputs
from pullback.ops.attention.checks import Options, checked_varlen, with_options
from pullback.ops.attention.common.batch_axes import axes_of
from pullback.ops.attention.common.head_tiles import tile_widths
from pullback.ops.attention.common.params import KERNELS, Kernel, Traits, traits_of
from pullback.ops.attention.dispatch import DISPATCHER, run_pass
from pullback.ops.attention.sm90 import backend as sm90
from pullback.ops.attention.sm90 import heuristics as sm90_heuristics
from pullback.ops.attention.triton.heuristics import Config, Configs, configs_for, shared_memory
from pullback.runtime.device import Gpu, current_gpu

SHAPES = {name: workload for name, workload in FULL.items() if isinstance(workload, Attention)} | {
    workload.name: workload
    for size in (32, 64, 96, 128, 256)
    for workload in (
        Attention(f"causal-{size}", (4, 1024 // size, 2048, size), causal=True),
        Attention(f"shared-{size}", (16, 512 // size, 1024, size), bias="shared", key_mask=True),
    )
}
CHOSEN = {f"chosen-{size}-block-{block}": (size, block) for size in (64, 128) for block in (64, 128)}
SHAPES |= {name: Attention(name, (1, 12, 32768, size)) for name, (size, _) in CHOSEN.items()}


def neighbours(kernel: Kernel, start: Configs, traits: Traits, gpu: Gpu) -> Iterator[Configs]:
    """Configs of `triton` that differ from `start` for this kernel."""
    current = getattr(start, kernel)
    options = [current._replace(stages=stages) for stages in (1, 2, 3, 4)]
    qk, v = (sum(tile_widths(size)) for size in (traits.qk_size, traits.v_size))
    width = {"fwd": v, "bwd_dq": qk, "bwd_dkdv": qk + v}[kernel]
    for (stationary, warps), streamed, matrices in itertools.product(
        ((64, 4), (128, 4), (128, 8)), (16, 32, 64, 128), (1, 2, 4) if traits.alike else (1,)
    ):
        # Accumulator registers per thread: the results that stay, and a step's scores.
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


def _an_eighth(q: Tensor, block: int) -> BlockSelection:
    blocks = q.shape[-2] // block
    indices = torch.rand(*q.shape[:-2], blocks, blocks, device=q.device).topk(blocks // 8).indices
    return BlockLayout.from_indices(indices, block, key_blocks=blocks)


@functools.lru_cache(maxsize=1)
def _load(shape: str, device: str) -> tuple[Call, Outputs, Cotangents]:
    x = SHAPES[shape].inputs(torch.device(device))
    x = x._replace(bias=None if x.bias is None else x.bias.detach())
    layout = _an_eighth(x.q, CHOSEN[shape][1]) if shape in CHOSEN else x.layout
    options = Options(*x.terms(x.mask), x.causal, x.sides, layout=layout, dropout=x.dropout)
    x = x._replace(q=x.q.detach(), k=x.k.detach(), v=x.v.detach())
    call = Call(x.q, x.k, x.v)
    if x.cu_seqlens is not None and x.dout is not None:
        call, options, x = checked_varlen(*x.packed), Options(causal=True), x._replace(dout=x.dout[0])
    call = with_options(call, options)._replace(has_backward=x.dout is not None)
    outputs = empty_outputs(call)
    run_pass("forward", call, outputs)
    return call, outputs, Cotangents(outputs.out if x.dout is None else x.dout, None)


def _pass_of(shape: str, kernel: str, device: str) -> tuple[Any, ...]:
    """The arguments of `run_pass`."""
    call, saved, cotangents = _load(shape, device)
    if kernel == "fwd":
        return "forward", call, empty_outputs(call)
    wanted = [place == 1 and SHAPES[shape].bias is not None for place in range(len(call.learned_terms))]
    return "backward", call, saved, cotangents, empty_gradients(call, wanted)


def launch(trial: Trial, device: str) -> list[Tensor]:
    run_pass(*(arguments := _pass_of(trial.shape, trial.kernel, device)))
    results = arguments[-1]
    if trial.kernel == "fwd":
        return [results.out]
    return [gradient for gradient in (*results[:3], *results.biases, results.table) if gradient is not None]


def override(trial: Trial) -> AbstractContextManager[None]:
    return DISPATCHER.override(trial.backend, config=lambda *_: trial.configs)


def trials_of(shape: str, searches: bool, device: str) -> Iterator[Trial]:
    call = _load(shape, device)[0].with_structure()
    traits, gpu = traits_of(call, axes_of(call)), current_gpu()
    shipped = configs_for(traits, gpu)
    for kernel in KERNELS:
        others = neighbours(kernel, shipped, traits, gpu) if searches else ()
        for configs in dict.fromkeys([shipped, *others]):
            yield Trial(shape, kernel, "triton", getattr(configs, kernel), configs)
        operation, _, *tensors = _pass_of(shape, kernel, device)
        if sm90.unsupported(operation, call, *tensors) is None:
            usual = sm90.config(operation, call)
            for config in dict.fromkeys([usual[kernel], *sm90_heuristics.candidates(call, kernel)]):
                yield Trial(shape, kernel, "sm90", config, usual | {kernel: config}, sm90.fill_of(call, kernel, config))
