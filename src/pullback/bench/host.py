"""What a call costs the host, on tensors too small to keep the GPU busy."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import pullback
from pullback.bench.case import OURS, TOLERANCE, Case, Contender, check_close
from pullback.bench.conv import draw

CHAIN = 10  # calls to a backward pass, whose fixed cost a model pays only once


def _chain(
    name: str,
    call: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    x: Tensor,
    layers: Sequence[Sequence[Tensor]],
) -> Contender:
    """`call` takes the last call's result, and one layer's own tensors. All of them get gradients."""
    leaves = [own.requires_grad_() for layer in ([x], *layers) for own in layer]
    dout = torch.randn_like(x)

    def forward() -> Tensor:
        out = x
        for layer in layers:
            out = call(out, *layer)
        return out

    def link(call: Callable[..., Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        out = call(*given)
        return [out.detach(), *torch.autograd.grad(out, given, dout.to(out.dtype))]

    def check() -> None:
        """Link by link, so that rounding does not add up."""
        for layer in layers:
            results = link(call, [x, *layer])
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                expected = link(formula, [own.detach().float().requires_grad_() for own in (x, *layer)])
            check_close(["out"] + ["a gradient"] * (1 + len(layer)), results, expected, TOLERANCE[x.dtype])

    return Contender(name, forward, lambda: torch.autograd.grad(forward(), leaves, dout), check, name != OURS)


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0) -> Tensor:
    k, v = (own.repeat_interleave(q.shape[1] // own.shape[1], 1) for own in (k, v))
    return (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1) @ v


@dataclass(frozen=True)
class AttentionCalls:
    """Each layer has its own keys, values and shared bias, and all have one key mask."""

    name: str
    shape: tuple[int, int, int, int] = (4, 4, 64, 32)  # B, H, L, D
    profiled = True

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        batch, heads, length, _ = self.shape
        shapes = self.shape, self.shape, (1, heads, length, length)
        q, layers = draw(device, self.shape), [[draw(device, shape) for shape in shapes] for _ in range(CHAIN)]
        kept = torch.arange(length, device=device) < length - torch.arange(batch, device=device).view(-1, 1, 1, 1)
        hidden = q.new_zeros(kept.shape).masked_fill(~kept, -math.inf)
        merged = [(k, v, bias + hidden) for k, v, bias in layers]

        def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
            return pullback.attention(q, k, v, bias=bias, mask=kept)

        def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, bias + hidden)

        def formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
            return _attention(q, k, v, bias + hidden)

        bare = _chain("SDPA, merged beforehand", F.scaled_dot_product_attention, _attention, q, merged)
        contenders = [_chain(name, call, formula, q, layers) for name, call in ((OURS, ours), ("SDPA", sdpa))]
        return Case([*contenders, dataclasses.replace(bare, is_peer=False)], calls=CHAIN, shows_memory=False)


@dataclass(frozen=True)
class DepthwiseCalls:
    """Channels-last, with a bias."""

    name: str
    shape: tuple[int, int, int, int] = (2, 32, 16, 16)
    taps: int = 3
    profiled = True

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        x, channels = draw(device, self.shape, channels_last=True), self.shape[1]
        filters = channels, 1, self.taps, self.taps
        layers = [(draw(device, filters, True) / self.taps, x.new_empty(channels).normal_()) for _ in range(CHAIN)]
        ours, torchs = (
            functools.partial(conv, padding=self.taps // 2, groups=channels)
            for conv in (pullback.functional.conv2d, F.conv2d)
        )
        contenders = [_chain(name, call, torchs, x, layers) for name, call in ((OURS, ours), ("PyTorch", torchs))]
        return Case(contenders, calls=CHAIN, shows_memory=False)


class _Cache:
    """Contiguous keys and values that grow by one, as transformers' do. Contenders share it, for like lengths."""

    def __init__(self, heads: int, size: int, lengths: range, device: torch.device) -> None:
        self._heads, self._size, self._lengths, self._place = heads, size, lengths, 0
        self._memory = draw(device, (2, lengths[-1], heads * size)).flatten(1)

    def take(self, grows: bool) -> tuple[Tensor, ...]:
        self._place = (self._place + grows) % len(self._lengths)
        count = self._heads * self._lengths[self._place] * self._size
        return tuple(own[:count].view(1, self._heads, -1, self._size) for own in self._memory)


@dataclass(frozen=True)
class DecodingCalls:
    """One query, against a number of keys that no earlier call had."""

    name: str
    heads: int = 32
    kv_heads: int = 8
    size: int = 64
    lengths: range = range(512, 8192)  # more than the clocks get through
    profiled = True

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        q, cache = draw(device, (1, self.heads, 1, self.size)), _Cache(self.kv_heads, self.size, self.lengths, device)

        def contender(name: str, call: Callable[..., Tensor], grows: bool = True, is_peer: bool = True) -> Contender:
            ready: list[tuple[Tensor, ...]] = []

            def check() -> None:
                for _ in range(17):  # Triton compiles apart for multiples of 16
                    k, v = cache.take(grows)
                    expected = _attention(q.float(), k.float(), v.float())
                    check_close(["out"], [call(q, k, v)], [expected], TOLERANCE[q.dtype])

            def before_step() -> None:
                ready.insert(0, cache.take(grows))

            return Contender(name, None, lambda: [call(q, *ready.pop())], check, is_peer, before_step)

        sdpa = contender("SDPA", functools.partial(F.scaled_dot_product_attention, enable_gqa=True))
        # cuDNN, where SDPA would pick it, builds a plan for each new length.
        not_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        contenders = [
            contender(OURS, pullback.attention, is_peer=False),
            contender(f"{OURS}, repeated length", pullback.attention, grows=False, is_peer=False),
            dataclasses.replace(sdpa, settings=lambda: sdpa_kernel(not_cudnn)),
        ]
        return Case(contenders, shows_memory=False)
