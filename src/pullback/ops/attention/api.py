"""`pullback.attention`: its arguments checked, and its errors worded."""

import math
from collections.abc import Sequence
from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor

from pullback.ops.attention.autograd import attend
from pullback.ops.attention.call import Call, Causal
from pullback.runtime.arguments import FLOAT_DTYPES, as_flag, as_number, autocast, check_float_dtype, check_tensor
from pullback.runtime.random import draw_seed

MAX_HEAD_SIZE = 256
MAX_TERMS = 3
MAX_SCALE = 3.4e38
# Kernels count positions in 32 bits, and a tile may reach past the end.
MAX_LENGTH = 2**30

Terms = Tensor | Sequence[Tensor | None] | None
CausalArgument = bool | Literal["top-left"]


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Terms = None,
    mask: Terms = None,
    causal: CausalArgument = False,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: Literal[False] = False,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Terms = None,
    mask: Terms = None,
    causal: CausalArgument = False,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Terms = None,
    mask: Terms = None,
    causal: CausalArgument = False,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dropout(softmax(scale * q @ k.mT + bias, over the keys that are kept)) @ v`, without storing the scores.

    Args:
        q: `[..., H, Lq, D]`, with any leading axes and any strides. D is 1 to 256.
        k: `[..., Hkv, Lk, D]`. H is a multiple of Hkv, and neighbouring query heads share a key head.
        v: `[..., Hkv, Lk, Dv]`. Dv is 1 to 256.
        bias: A float tensor, or up to three that are added. Each broadcasts to `[..., H, Lq, Lk]`, and its head axis
            may also be Hkv. Each gets its gradient in its own shape and dtype.
        mask: A bool tensor, or up to three, shaped like a bias. A key is kept where all are True.
        causal: `True` aligns the last query with the last key; `"top-left"` the first with the first, as torch does.
        scale: By default `1 / sqrt(D)`.
        dropout: The chance of dropping each weight, in [0, 1). It is seeded from torch's generator.
        return_lse: Also return each row's log-sum-exp, `[..., H, Lq]` in fp32. It is differentiable.

    Returns:
        `[..., H, Lq, Dv]`, or that and the log-sum-exp. A row with no key gives zeros, and a log-sum-exp of -inf.
    """
    q, k, v = autocast("q", q), autocast("k", k), autocast("v", v)
    _check_qkv(q, k, v)
    biases, masks = _terms("bias", bias, q, k), _terms("mask", mask, q, k)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else as_number("scale", scale)
    if not -MAX_SCALE < scale < MAX_SCALE:
        raise ValueError(f"scale must be finite in float32, but got {scale}")
    dropout = as_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1), but got {dropout}")
    return_lse = as_flag("return_lse", return_lse)
    alignment = _alignment(causal)

    seed = draw_seed(q.device) if dropout > 0 else None
    out, lse = attend(Call(q, k, v, biases, masks, seed, alignment, scale, dropout), return_lse)
    return out if lse is None else (out, lse)


def is_causal_bias(value: object) -> bool:
    """torch's CausalBias passes for a float tensor, but holds no values. Importing its class would take seconds."""
    return type(value).__name__ == "CausalBias"


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_float_dtype("q", q.dtype)
    if q.ndim < 3:
        raise ValueError(f"q must be [..., H, Lq, D], but got shape {list(q.shape)}")
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, but got {tensor.dtype}")
        _check_device(name, tensor, q)
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        expected = _spell(*q.shape[:-3], "Hkv", "Lk", q.shape[-1])
        raise ValueError(f"k must be {expected} to fit q of shape {list(q.shape)}, but got {list(k.shape)}")
    if v.shape[:-1] != k.shape[:-1]:
        expected = _spell(*k.shape[:-1], "Dv")
        raise ValueError(f"v must be {expected} to fit k of shape {list(k.shape)}, but got {list(v.shape)}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q's heads must be a multiple of k's, but q has {heads} and k has {kv_heads}. The layout is [..., H, L, D]"
        )
    for name, tensor in (("q", q), ("v", v)):
        if not 1 <= tensor.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name}'s head size must be 1 to {MAX_HEAD_SIZE}, but got {tensor.shape[-1]}")
        if tensor.shape[-2] > MAX_LENGTH:
            raise ValueError(f"{name}'s length must be at most {MAX_LENGTH}, but got {tensor.shape[-2]}")


def _terms(kind: Literal["bias", "mask"], given: Terms, q: Tensor, k: Tensor) -> list[Tensor]:
    if isinstance(given, (tuple, list)):
        named = [(f"{kind}[{place}]", term) for place, term in enumerate(given) if term is not None]
    else:
        named = [] if given is None else [(kind, given)]
    if len(named) > MAX_TERMS:
        raise ValueError(f"{kind} takes at most {MAX_TERMS} tensors, but got {len(named)}")
    for name, term in named:
        check_tensor(name, term)
        if kind == "mask" and term.dtype != torch.bool:
            raise TypeError(
                f"{name} must be a bool tensor (True keeps), but got {term.dtype}. "
                "Pass an additive mask as bias, or a mask of 0 and 1 as mask.bool()"
            )
        if kind == "bias" and term.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, but got {term.dtype}. "
                "Pass a bool tensor as mask"
            )
        check_term(name, term, q, k)
    return [term for _, term in named]


def check_term(name: str, term: Tensor, q: Tensor, k: Tensor) -> None:
    """Check the device and the shape of a bias or mask."""
    if is_causal_bias(term):
        raise TypeError(f"{name} must hold values, but got a CausalBias. Pass causal instead")
    _check_device(name, term, q)
    scores = (*q.shape[:-1], k.shape[-2])
    if term.ndim > q.ndim or not all(
        term.shape[axis] == 1 or term.shape[axis] == scores[axis] or (axis == -3 and term.shape[-3] == k.shape[-3])
        for axis in range(-term.ndim, 0)
    ):
        grouped = f" (or with {k.shape[-3]} heads)" if k.shape[-3] != q.shape[-3] else ""
        raise ValueError(
            f"{name} must broadcast to the scores' shape {list(scores)}{grouped}, but got {list(term.shape)}"
        )


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on the queries' device, {q.device}, but is on {tensor.device}")


def _alignment(causal: CausalArgument) -> int:
    if isinstance(causal, (bool, np.bool_)):
        return Causal.BOTTOM_RIGHT.value if causal else Causal.NONE.value
    if isinstance(causal, str) and causal == "top-left":
        return Causal.TOP_LEFT.value
    raise ValueError(f'causal must be False, True or "top-left", but got {causal!r}')


def _spell(*sizes: object) -> str:
    return f"[{', '.join(str(size) for size in sizes)}]"
