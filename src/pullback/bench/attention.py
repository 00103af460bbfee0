"""Attention workloads: their tensors, their peers, and their right answers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import pullback
from pullback.bench.case import OURS, Case, Contender, check_close

TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}
REFERENCE_SCORES = 2**26


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: Tensor | None
    causal: bool
    dout: Tensor

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in self[:4] if isinstance(x, Tensor)]


@dataclass(frozen=True)
class Attention:
    name: str
    shape: tuple[int, int, int, int]  # B, H, L, D
    bias: Literal["shared", "full"] | None = None  # [1, H, L, L] or [B, H, L, L], with its gradient
    key_mask: bool = False  # each sample keeps a random 90 to 100% prefix
    causal: bool = False
    with_flex: bool = True

    def inputs(self, device: torch.device) -> Inputs:
        batch, heads, length, _ = self.shape
        generator = torch.Generator(device).manual_seed(0)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        draw = functools.partial(torch.randn, dtype=dtype, device=device, generator=generator, requires_grad=True)
        bias = mask = None
        if self.bias is not None:
            bias = draw((batch if self.bias == "full" else 1, heads, length, length))
        if self.key_mask:
            kept = torch.randint(math.ceil(0.9 * length), length + 1, (batch,), device=device, generator=generator)
            mask = torch.arange(length, device=device) < kept.view(batch, 1, 1, 1)
        q, k, v, dout = (draw(self.shape) for _ in range(4))
        return Inputs(q, k, v, bias, mask, self.causal, dout.detach())

    def prepare(self, device: torch.device) -> Case:
        x = self.inputs(device)
        expected = _expected(x)
        ours = functools.partial(pullback.attention, x.q, x.k, x.v, bias=x.bias, mask=x.mask, causal=x.causal)
        contenders = [
            _contender(OURS, ours, x, expected, is_peer=False),
            _contender("SDPA", lambda: _sdpa(x), x, expected),
        ]
        if self.with_flex:
            contenders.append(_contender("FlexAttention", _flex(x), x, expected))
        if self.with_flex and x.bias is not None:
            bare = x._replace(bias=None, mask=None)
            contenders.append(_contender("cuDNN, no bias", lambda: _cudnn(bare), bare, _expected(bare), is_peer=False))
        # Seven products a step. Each input is read by both passes, and each result and gradient crosses once or twice.
        flops = 7 * 2 * x.q.numel() * x.k.shape[-2] / (2 if x.causal else 1)
        return Case(contenders, flops, traffic=12 * x.q.nbytes + (0 if x.bias is None else 3 * x.bias.nbytes))


def _contender(
    name: str, forward: Callable[[], Tensor], x: Inputs, expected: Sequence[Tensor], is_peer: bool = True
) -> Contender:
    def step() -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, x.leaves, x.dout)]

    def check() -> None:
        names = ("out", "dq", "dk", "dv", "dbias")[: len(expected)]
        check_close(names, step(), expected, TOLERANCE[x.q.dtype])

    return Contender(name, forward, step, check, is_peer)


def _expected(x: Inputs) -> list[Tensor]:
    """The formula in fp32, a few samples at a time."""
    batch, heads, length, size = x.q.shape
    results = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (x.q, *x.leaves)]
    count = max(1, REFERENCE_SCORES // (heads * length * length))
    for start in range(0, batch, count):
        samples = slice(start, start + count)
        parts = [_samples(leaf, samples).detach().float().requires_grad_() for leaf in x.leaves]
        q, k, v, *bias = parts
        scores = sum(bias, q @ k.mT / math.sqrt(size))
        if x.mask is not None:
            scores = scores.masked_fill(~x.mask[samples], -math.inf)
        if x.causal:
            scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
        out = scores.softmax(-1) @ v
        for total, part in zip(results, (out, *torch.autograd.grad(out, parts, x.dout[samples].float())), strict=True):
            _samples(total, samples).add_(part.detach())
    return results


def _samples(tensor: Tensor, samples: slice) -> Tensor:
    return tensor[samples] if len(tensor) > 1 else tensor


def _sdpa(x: Inputs) -> Tensor:
    merged = x.mask if x.bias is None else x.bias
    if x.bias is not None and x.mask is not None:
        merged = x.bias.masked_fill(~x.mask, -math.inf)
    return F.scaled_dot_product_attention(x.q, x.k, x.v, merged, is_causal=x.causal)


def _cudnn(x: Inputs) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _sdpa(x)


def _flex(x: Inputs) -> Callable[[], Tensor]:
    """Max-autotuned, with its block mask built beforehand."""
    from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

    batch, _, length, _ = x.q.shape
    rules: list[Callable[..., Tensor]] = []
    if x.mask is not None:
        kept = x.mask[:, 0, 0]
        rules.append(lambda b, h, query, key: kept[b, key])
    if x.causal:
        rules.append(lambda b, h, query, key: key <= query)
    blocks = create_block_mask(and_masks(*rules), batch, None, length, length, x.q.device) if rules else None

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        table = None if bias is None else bias.squeeze(0)

        def add_bias(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if table is None:
                return score
            return score + (table[h, query, key] if table.ndim == 3 else table[b, h, query, key])

        return cast(Tensor, flex_attention(q, k, v, add_bias, blocks))

    compiled = torch.compile(attend, mode="max-autotune-no-cudagraphs", dynamic=False)
    return lambda: compiled(x.q, x.k, x.v, x.bias)
