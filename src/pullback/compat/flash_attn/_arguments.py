"""FlashAttention's arguments as attention's, and attention's results as FlashAttention's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.api import run
from pullback.ops.attention.call import MAX_LENGTH, Call
from pullback.ops.attention.checks import Options, check_term, checked_qkv, checked_rate, checked_varlen
from pullback.ops.attention.terms import ALiBi
from pullback.runtime.checks import as_integer, as_number, check_float_dtype, check_tensor


def check_four_axes(name: str, tensor: Tensor, layout: str) -> None:
    check_tensor(name, tensor)
    if tensor.ndim != 4:
        raise ValueError(f"{name} must be {layout}, but got shape {list(tensor.shape)}")


def heads_first(**named: Tensor) -> Call:
    for name, tensor in named.items():
        check_four_axes(name, tensor, "[B, L, H, D]")
    q, k, v = named.values()
    fits = k.shape[0] == q.shape[0] and k.shape[-1] == q.shape[-1] and v.shape[:-1] == k.shape[:-1]
    if not fits or q.shape[2] % max(k.shape[2], 1) != 0:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise ValueError(
            f"{', '.join(named)} must be [B, Lq, H, D], [B, Lk, Hkv, D] and [B, Lk, Hkv, Dv], with H a multiple of "
            f"Hkv, but got {shapes}"
        )
    return checked_qkv(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))


def varlen_call(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any, max_seqlen_k: Any
) -> Call:
    """FlashAttention's callers often pass the longest lengths as tensors."""
    tensors, given = (q, k, v, cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    for name, own in zip(("max_seqlen_q", "max_seqlen_k"), given, strict=True):
        if isinstance(own, Tensor) and own.numel() != 1:
            raise ValueError(f"{name} must be one number, but got shape {list(own.shape)}")
    if not torch.compiler.is_compiling():
        return checked_varlen(*tensors, *[int(own) if isinstance(own, Tensor) else own for own in given])
    # A compiler cannot branch on a tensor's value, so that goes around the checks. The operator holds it to cu_seqlens.
    call = checked_varlen(*tensors, *[0 if isinstance(own, Tensor) else own for own in given])
    longest: list[Any] = [
        own.long().clamp(0, MAX_LENGTH).item() if isinstance(own, Tensor) else checked
        for own, checked in zip(given, call.shape[-2:], strict=True)
    ]
    return call._replace(varlen_shape=[*call.shape[:-2], *longest])


def options_of(
    call: Call,
    dropout: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
) -> Options:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be (left, right), with -1 for no bound, but got {window_size!r}")
    window = [None if as_integer("each side of window_size", side) < 0 else side for side in window_size]
    if slopes is not None:
        check_tensor("alibi_slopes", slopes)
        check_float_dtype("alibi_slopes", slopes.dtype)
        if slopes.ndim not in (1, 2) or tuple(slopes.shape) != call.shape[2 - slopes.ndim : 2]:
            expected = f"[{call.shape[1]}] or {list(call.shape[:2])}"
            raise ValueError(f"alibi_slopes must be {expected}, a slope for each head, but got {list(slopes.shape)}")
        check_term("alibi_slopes", slopes[..., None, None], call)
    return Options(
        bias=None if slopes is None else ALiBi(slopes.detach()),
        causal=bool(causal),
        window=window,
        scale=scale_of(scale),
        softcap=cap_of(softcap),
        dropout=checked_rate("dropout_p", dropout),
    )


def scale_of(scale: float | None) -> float | None:
    return None if scale is None else as_number("softmax_scale", scale)


def cap_of(softcap: float | None) -> float | None:
    return softcap if softcap is not None and as_number("softcap", softcap) > 0 else None


def results_of(call: Call, options: Options, return_attn_probs: bool | None) -> Any:
    """The probabilities are never stored, so None takes their place."""
    out, lse = run(call, options, bool(return_attn_probs))
    out = out.transpose(-3, -2)
    return out if lse is None else (out, lse, None)
