"""Causal filters with SiLU, as in Mamba: forward, and the gradients of x, the weight and the bias."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.bench.case import CUDNN_SEARCHES, OURS, TOLERANCE, Case, Contender, check_close
from pullback.bench.conv import draw
from pullback.compat.causal_conv1d import causal_conv1d_fn

Filter = Callable[[Tensor, Tensor, Tensor], Tensor]


def _in_pytorch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(
        F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[2]]
    )


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = causal_conv1d_fn(x, weight, bias, activation="silu")
    return out


def _installed_peers() -> Iterator[tuple[str, Filter]]:
    with contextlib.suppress(ImportError):
        theirs = importlib.import_module("causal_conv1d").causal_conv1d_fn
        yield "causal-conv1d", lambda *given: theirs(*given, activation="silu")
    with contextlib.suppress(ImportError):
        flas = importlib.import_module("fla.modules.convolution").causal_conv1d
        yield "fla-core", lambda x, weight, bias: flas(x.mT, weight, bias, activation="silu")[0].mT


@dataclass(frozen=True)
class Causal:
    name: str
    shape: tuple[int, int, int]
    width: int = 4
    channels_last: bool = False

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        x, dout = (draw(device, self.shape, self.channels_last) for _ in range(2))
        weight, bias = draw(device, (self.shape[1], self.width)), draw(device, self.shape[1:2])
        given = [own.requires_grad_() for own in (x, weight, bias)]

        def step(function: Filter, *tensors: Tensor) -> list[Tensor]:
            out = function(*tensors)
            return [out, *torch.autograd.grad(out, tensors, dout.to(out.dtype))]

        def contender(name: str, function: Filter) -> Contender:
            def check() -> None:
                with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                    expected = step(_in_pytorch, *(own.detach().float().requires_grad_() for own in given))
                truths = [own.detach() for own in expected]
                check_close(("out", "dx", "dweight", "dbias"), step(function, *given), truths, TOLERANCE[x.dtype])

            calls = (lambda: function(*given)), (lambda: step(function, *given))
            return Contender(name, *calls, check, is_peer=name != OURS, settings=CUDNN_SEARCHES)

        peers = [("PyTorch", _in_pytorch), *(_installed_peers() if x.is_cuda else ())]
        return Case([contender(*own) for own in [(OURS, _ours), *peers]], traffic=5 * x.nbytes)
