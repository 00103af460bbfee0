"""Convolution's trials: each kernel for a whole depthwise layer, and the tiles of a dense layer's dgrad."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pullback.bench.conv import Layer, draw
from pullback.bench.layers import Depthwise
from pullback.bench.tune.trial import Trial
from pullback.bench.workloads import FULL
from pullback.ops.conv import dispatch
from pullback.ops.conv.call import DGRAD, FPROP, PASSES, WGRAD, Convolution
from pullback.ops.conv.geometry import Axis
from pullback.ops.conv.triton import backend
from pullback.ops.conv.triton.heuristics import GemmConfig, banded_config, depthwise_config, sliding_configs
from pullback.runtime.device import current_gpu

SHAPES: dict[str, Depthwise | Layer] = {
    name: own
    for name, own in FULL.items()
    if isinstance(own, Depthwise) or (isinstance(own, Layer) and own.makes == "input gradient")
}
SHAPES |= {  # whole layers in the other memory format too
    f"{name}-{'first' if own.channels_last else 'last'}": dataclasses.replace(own, channels_last=not own.channels_last)
    for name, own in SHAPES.items()
    if isinstance(own, Depthwise)
}


@functools.lru_cache(maxsize=1)
def _load(shape: str, device: str) -> Convolution:
    layer = SHAPES[shape]
    samples, channels, *sizes = layer.shape
    if isinstance(layer, Depthwise):
        filters, groups, dilation, left = channels, channels, 1, layer.kernel_size // 2
    else:
        filters, groups, dilation, left = layer.filters, layer.groups, layer.dilation, layer.padding
    axes = tuple(Axis(size, size // layer.stride, layer.kernel_size, layer.stride, dilation, left) for size in sizes)
    weight_shape = filters, channels // groups, *[layer.kernel_size] * len(sizes)
    shapes = layer.shape, weight_shape, (samples, filters, *(axis.output_size for axis in axes))
    x, weight, y = (draw(torch.device(device), own, layer.channels_last) for own in shapes)
    return Convolution(x, weight, y, draw(x.device, (filters,)), axes, groups)


def launch(trial: Trial, device: str) -> list[Tensor]:
    call = _load(trial.shape, device)
    if trial.kernel == "fprop":
        return [dispatch.run(FPROP, call._replace(output=torch.empty_like(call.output)))]
    dgrad = call._replace(input=torch.empty_like(call.input), bias=None)
    if trial.kernel == "dgrad":
        return [dispatch.run(DGRAD, dgrad)]
    dweight, dbias = call.weight.new_empty(call.weight.shape), call.weight.new_empty(call.groups)
    dispatch.run_backward(dgrad, call._replace(weight=dweight, bias=dbias))
    return [dgrad.input, dweight, dbias]


def override(trial: Trial) -> AbstractContextManager[None]:
    """A backward that is two passes has dgrad's config as its `configs`."""
    by_pass = {"dgrad": trial.configs or trial.config}
    return dispatch.DISPATCHER.override("triton", lambda operation, call: by_pass.get(operation, trial.config))


def _gemm_neighbours(shipped: GemmConfig, itemsize: int) -> Iterator[GemmConfig]:
    for block_m, block_k, warps, stages in itertools.product((64, 128, 256), (32, 64, 128), (4, 8), (2, 3, 4)):
        accumulators = block_m * shipped.block_n // (32 * warps)
        fits = (block_m + shipped.block_n) * block_k * itemsize * stages <= current_gpu().shared_memory
        if fits and block_m >= 16 * warps and accumulators <= 128 and block_k <= 2 * shipped.block_k:
            yield GemmConfig(block_m, shipped.block_n, block_k, warps, stages)


def _depthwise_options(call: Convolution, kind: int, searches: bool) -> Iterator[tuple[Any, Any]]:
    """Each with dgrad's config, where that is a pass of its own."""
    gpu = current_gpu()
    for choose in (
        lambda own: backend.config(PASSES[own], call._replace(with_dgrad=True)),
        lambda own: depthwise_config(call, own, gpu),
        lambda own: banded_config(call, own, gpu) or depthwise_config(call, own, gpu),
    ):
        yield choose(kind), choose(DGRAD) if kind == WGRAD else None
    yield from ((own, None) for own in sliding_configs(call, kind)[: None if searches else 2])


def trials_of(shape: str, searches: bool, device: str) -> Iterator[Trial]:
    if not (call := _load(shape, device)).is_depthwise:
        shipped = backend.config("dgrad", call)
        assert isinstance(shipped, GemmConfig)
        others = _gemm_neighbours(shipped, call.input.itemsize) if searches else ()
        yield from (Trial(shape, "dgrad", "triton", own) for own in dict.fromkeys([shipped, *others]))
        return
    passes = {"fprop": FPROP, "backward": WGRAD} if isinstance(SHAPES[shape], Depthwise) else {"dgrad": DGRAD}
    for name, kind in passes.items():
        options = {repr(own): own for own in _depthwise_options(call, kind, searches)}
        yield from (Trial(shape, name, "triton", *own) for own in options.values())
