"""The specification and the CPU path, in PyTorch operators.

out[t] = silu(bias + sum(weight[k] * x[t - (width - 1) + k] for each tap k that lies in t's document))
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.causal_conv.call import CausalConvolution, Decoding


def _wide(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(like.dtype, torch.float32))


def _visible(call: CausalConvolution, values: Tensor, tap: int) -> Tensor:
    """`values` has an entry for each output token. It is selected, not multiplied, so that no NaN crosses over."""
    if (documents := call.documents) is None:
        return values
    back = call.weight.shape[1] - 1 - tap
    earlier = documents[:, (torch.arange(documents.shape[1], device=documents.device) - back).clamp(min=0)]
    return values.where(((earlier == documents) & (documents >= 0))[:, None], 0)


def _taps(call: CausalConvolution) -> Iterator[Tensor]:
    x, width = _wide(call.x, call.x), call.weight.shape[1]
    whole = F.pad(x, (width - 1, 0)) if call.history is None else torch.cat([_wide(call.history, x), x], 2)
    return (_visible(call, whole[..., tap : tap + x.shape[2]], tap) for tap in range(width))


def _sums(call: CausalConvolution) -> Tensor:
    weight = _wide(call.weight, call.x)
    terms = [weight[:, tap, None] * values for tap, values in enumerate(_taps(call))]
    sums = sum(terms[1:], terms[0])
    return sums if call.bias is None else _visible(call, sums + _wide(call.bias, sums)[:, None], len(terms) - 1)


def formula(call: CausalConvolution) -> Tensor:
    """It is differentiable to any order, under any transform."""
    return (F.silu(_sums(call)) if call.silu else _sums(call)).to(call.x.dtype)


def forward(call: CausalConvolution, out: Tensor) -> None:
    out.copy_(formula(call))


def gradients(call: CausalConvolution, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the history and x end to end, of the weight, and of the bias."""
    weight, width = _wide(call.weight, call.x), call.weight.shape[1]
    dsums = _visible(call, _wide(dout, call.x), width - 1)
    if call.silu:
        sums = _sums(call)
        dsums = dsums * sums.sigmoid() * (1 + sums * (1 - sums.sigmoid()))
    terms = [F.pad(weight[:, tap, None] * _visible(call, dsums, tap), (tap, width - 1 - tap)) for tap in range(width)]
    dweight = torch.stack([(dsums * values).sum((0, 2)) for values in _taps(call)], 1)
    return sum(terms[1:], terms[0]), dweight, dsums.sum((0, 2))


def backward(call: CausalConvolution, dout: Tensor, results: Sequence[Tensor]) -> None:
    dwhole, *rest = gradients(call, dout)
    for result, values in zip(results, (dwhole[..., call.weight.shape[1] - 1 :], *rest), strict=False):
        result.copy_(values)


def decoded(call: Decoding) -> Tensor:
    """It is differentiable, but for the state that it leaves."""
    (samples, channels, length), (count, _, size), device = call.x.shape, call.state.shape, call.x.device
    entries = torch.arange(samples, device=device) if call.entries is None else call.entries.long()
    exists = (entries >= 0) & (entries < count)
    old = call.state[entries.clamp(0, max(count - 1, 0))]
    # A ring is turned to have its latest token last, and then turned back.
    turns = None if call.lengths is None or size == 0 else call.lengths.long()[:, None, None]
    places = torch.arange(size, device=device).expand(samples, channels, size)
    old = old if turns is None else old.gather(2, (places + turns) % size)
    history = old[..., size - (call.weight.shape[1] - 1) :]
    out = formula(CausalConvolution(call.x, call.weight, call.bias, None, history, call.silu))
    new = torch.cat([old, call.x.to(old.dtype)], 2)[..., length:].detach()
    new = new if turns is None else new.gather(2, (places - turns - length) % size)
    if call.entries is None:
        call.state.detach().copy_(new)
        return out
    call.state.detach()[entries[exists]] = new[exists]
    return out.masked_fill((entries < 0)[:, None, None], 0).masked_fill((entries >= count)[:, None, None], math.nan)


def decode(call: Decoding, out: Tensor) -> None:
    out.copy_(decoded(call))
