"""Whole depthwise layers: the forward, and the gradients of the input, the weight and the bias."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import pullback
from pullback.bench.case import CUDNN_SEARCHES, OURS, TOLERANCE, Case, Contender, check_close
from pullback.bench.conv import draw, without_cudnn
from pullback.compat.causal_conv1d import causal_conv1d_fn

Function = Callable[[Tensor, Tensor, Tensor], Tensor]
TORCHS = "PyTorch"


def _case(functions: Mapping[str, Function], given: Sequence[Tensor], dout: Tensor) -> Case:
    x = given[0]
    leaves = [own.requires_grad_() for own in given]

    def step(function: Function, *tensors: Tensor) -> list[Tensor]:
        out = function(*tensors)
        return [out, *torch.autograd.grad(out, tensors, dout.to(out.dtype))]

    def contender(name: str, function: Function) -> Contender:
        def check() -> None:
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                expected = step(functions[TORCHS], *(own.detach().float().requires_grad_() for own in leaves))
            truths = [own.detach() for own in expected]
            check_close(("out", "dx", "dweight", "dbias"), step(function, *leaves), truths, TOLERANCE[x.dtype])

        calls = (lambda: function(*leaves)), (lambda: step(function, *leaves))
        return Contender(name, *calls, check, is_peer=name != OURS, settings=CUDNN_SEARCHES)

    contenders = [contender(*own) for own in functions.items()]
    return Case(contenders, traffic=3 * x.nbytes + 2 * dout.nbytes, compile=lambda: without_cudnn(contenders[0].step))


@dataclass(frozen=True)
class Depthwise:
    """Its padding keeps the size, divided by the stride."""

    name: str
    shape: tuple[int, ...]
    kernel_size: int
    channels_last: bool = False
    stride: int = 1

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        (samples, channels, *sizes), name = self.shape, f"conv{len(self.shape) - 2}d"
        shapes = self.shape, (channels, 1, *[self.kernel_size] * len(sizes))
        output_shape = samples, channels, *((size - 1) // self.stride + 1 for size in sizes)
        x, weight, dout = (draw(device, own, self.channels_last) for own in (*shapes, output_shape))
        settings = {"stride": self.stride, "padding": self.kernel_size // 2, "groups": channels}
        libraries = {OURS: pullback.functional, TORCHS: F}
        functions = {own: functools.partial(getattr(library, name), **settings) for own, library in libraries.items()}
        return _case(functions, (x, weight, draw(device, (channels,))), dout)


@dataclass(frozen=True)
class Causal:
    """With SiLU, as in Mamba."""

    name: str
    shape: tuple[int, int, int]
    width: int = 4
    channels_last: bool = False

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        x, dout = (draw(device, self.shape, self.channels_last) for _ in range(2))
        functions: dict[str, Function] = {OURS: functools.partial(causal_conv1d_fn, activation="silu"), TORCHS: _padded}
        functions.update(_installed_peers() if x.is_cuda else ())
        return _case(functions, (x, draw(device, (self.shape[1], self.width)), draw(device, self.shape[1:2])), dout)


def _padded(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    sums = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return F.silu(sums[..., : x.shape[2]])


def _installed_peers() -> Iterator[tuple[str, Function]]:
    with contextlib.suppress(ImportError):
        yield (
            "causal-conv1d",
            functools.partial(importlib.import_module("causal_conv1d").causal_conv1d_fn, activation="silu"),
        )
    with contextlib.suppress(ImportError):
        flas = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
        yield "fla-core", lambda x, weight, bias: flas(x.mT, weight, bias, activation="silu")[0].mT
