"""Convolution and fold workloads: their tensors, their peers, and their right answers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pullback
from pullback.bench.case import CUDNN_SEARCHES, OURS, Case, float_dtype, single_pass
from pullback.ops.conv.memory_format import empty_in_format

TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
_contender = functools.partial(single_pass, tolerance=TOLERANCE)


def draw(device: torch.device, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    like = torch.empty(0, dtype=float_dtype(device), device=device)
    return empty_in_format(like, shape, channels_last).normal_()


def without_cudnn(call: Callable[[], object]) -> None:
    """For compiling. cuDNN keeps its first choice for a layer, and must search later, on a quiet GPU.

    Other flags, which a model compiles under, would not do: our own calls of cuDNN set theirs.
    """
    with torch.backends.cudnn.flags(enabled=False):
        call()


@dataclass(frozen=True)
class Layer:
    """One pass of a convolution: by default, dgrad. Its padding keeps the size, divided by the stride."""

    name: str
    shape: tuple[int, ...]  # of the input
    filters: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    channels_last: bool = False
    makes: str = "input gradient"  # or "output", or "weight gradient"

    @property
    def padding(self) -> int:
        return max((self.kernel_size - 1) * self.dilation + 2 - self.stride, 0) // 2

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.shape[1] // self.groups, *[self.kernel_size] * (len(self.shape) - 2)

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        rank = len(self.shape) - 2
        shapes = (
            self.shape,
            self.weight_shape,
            (self.shape[0], self.filters, *(n // self.stride for n in self.shape[2:])),
        )
        x, w, dy = (draw(device, shape, self.channels_last) for shape in shapes)
        settings = [self.stride] * rank, [self.padding] * rank, [self.dilation] * rank

        def torchs(x: Tensor, w: Tensor, dy: Tensor) -> Callable[[], Tensor]:
            # cuDNN takes one spatial axis channels-last only as the second of two.
            lifts = rank == 1 and self.channels_last
            own = [[extra, *setting] if lifts else setting for extra, setting in zip((1, 0, 1), settings, strict=True)]
            x, w, dy = (tensor.unsqueeze(2) if lifts else tensor for tensor in (x, w, dy))
            arguments: tuple[Any, ...] = (*own, False, [0] * len(own[0]), self.groups)
            if self.makes == "output":
                return lambda: torch.convolution(x, w, None, *arguments)
            wanted = [self.makes == "input gradient", self.makes == "weight gradient", False]
            backward, place = torch.ops.aten.convolution_backward.default, wanted.index(True)
            return lambda: backward(dy, x, w, None, *arguments, wanted)[place]

        ours = functools.partial(pullback.conv_backward_data, dy, w, self.shape, *settings, self.groups)
        if self.makes != "input gradient":
            leaf = w.detach().requires_grad_(self.makes == "weight gradient")
            ours = functools.partial(
                getattr(pullback.functional, f"conv{rank}d"), x, leaf, None, *settings, self.groups
            )
            if leaf.requires_grad:
                y = ours()
                ours = functools.partial(lambda: torch.autograd.grad(y, leaf, dy, retain_graph=True)[0])

        def expected() -> Tensor:
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                return torchs(x.float().contiguous(), w.float().contiguous(), dy.float().contiguous())()

        contenders = [
            _contender(OURS, ours, expected, settings=CUDNN_SEARCHES),
            _contender("PyTorch", torchs(x, w, dy), expected, settings=CUDNN_SEARCHES),
        ]
        flops, traffic = 2 * dy.numel() * w[0].numel(), x.nbytes + w.nbytes + dy.nbytes
        return Case(contenders, flops, traffic, compile=lambda: without_cudnn(ours))


@dataclass(frozen=True)
class Columns:
    name: str
    shape: tuple[int, int, int, int]  # of unfold's input
    kernel_size: int
    stride: int
    padding: int
    folds: bool
    with_compiled: bool = True

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        windows = math.prod((size + 2 * self.padding - self.kernel_size) // self.stride + 1 for size in self.shape[2:])
        shapes = self.shape, (self.shape[0], self.shape[1] * self.kernel_size**2, windows)
        given, name = draw(device, shapes[self.folds]), "fold" if self.folds else "unfold"
        arguments = (*[self.shape[2:]] * self.folds, self.kernel_size, 1, self.padding, self.stride)

        def torchs(given: Tensor) -> Tensor:
            result: Tensor = getattr(F, name)(given, *arguments)
            return result

        calls = {OURS: lambda: getattr(pullback.functional, name)(given, *arguments), "PyTorch": lambda: torchs(given)}
        if self.with_compiled:
            compiled = torch.compile(torchs, dynamic=False)
            calls["compiled PyTorch"] = lambda: compiled(given)
        contenders = [_contender(name, call, lambda: torchs(given.float())) for name, call in calls.items()]
        return Case(contenders, traffic=sum(map(math.prod, shapes)) * given.itemsize)
