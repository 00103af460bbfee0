"""Stands in for FlashAttention 2, for Uni-Fold's fork of it, and for dynamic-mask attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.api import run
from pullback.ops.attention.call import Call
from pullback.ops.attention.checks import (
    Options,
    check_term,
    checked_qkv,
    checked_rate,
    checked_varlen,
)
from pullback.runtime.checks import as_integer, as_number, check_float_dtype, check_tensor
from pullback.runtime.plan import planned
from pullback.runtime.sizes import ceil_div
from pullback.runtime.softmax_checks import check_bool

__all__ = ["flash_attn_func", "flash_attn_unpadded_func", "flash_attn_varlen_func", "flash_dmattn_func"]


@planned
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[B, L, H, D]`. It is always deterministic.

    With `return_attn_probs` it returns the output, the log-sum-exp `[B, H, Lq]`, and None for the probabilities.
    """
    call = _heads_first(q=q, k=k, v=v)
    options = _options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = run(call, options, bool(return_attn_probs))
    return out.transpose(1, 2) if lse is None else (out.transpose(1, 2), lse, None)


@planned
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences packed as `[total, H, D]`. The log-sum-exp is `[H, total]`."""
    if block_table is not None:
        raise NotImplementedError("block_table must be None: pullback does not read paged caches")
    call = _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = run(call, options, bool(return_attn_probs))
    return out.transpose(0, 1) if lse is None else (out.transpose(0, 1), lse, None)


@planned
def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention over `[total, H, D]`, as Uni-Fold calls it.

    `attn_mask` is additive, `[B, H or 1, Lq or 1, Lk]`. `attn_bias` is `[n, H, Lq, Lk]`, and sequence b uses entry
    `b % n`. Both get their gradients. `causal` aligns the first query with the first key, as FlashAttention 1 did.
    """
    call = _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    for name, term in (("attn_mask", attn_mask), ("attn_bias", attn_bias)):
        if term is not None:
            _check_four_axes(name, term, "[B or n, H, Lq, Lk]")
            check_float_dtype(name, term.dtype)
            check_term(name, term[:1] if name == "attn_bias" else term, call)
    if attn_bias is not None and (period := attn_bias.shape[0]) > 1:
        # The sequences become rows of `period`, which share the bias. Empty ones fill the last row.
        count = call.shape[0]
        rows = ceil_div(count, period)
        cu_seqlens_q, cu_seqlens_k = (_repeat_last(own, rows * period - count) for own in (cu_seqlens_q, cu_seqlens_k))
        shape = [rows, period, *call.shape[1:]]
        call = call._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, varlen_shape=shape)
        if attn_mask is not None and attn_mask.shape[0] != 1:
            attn_mask = _repeat_last(attn_mask, rows * period - count).unflatten(0, (rows, period))
    options = Options(
        bias=(attn_mask, attn_bias),
        causal="top-left" if causal else False,
        scale=_scale(softmax_scale),
        dropout=checked_rate("dropout_p", dropout_p),
    )
    return run(call, options)[0].transpose(0, 1)


@planned
def flash_dmattn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """Attention over `[B, L, H, D]`, with a bool mask and a bias, each `[B or 1, H or Hkv or 1, Lq or 1, Lk or 1]`."""
    call = _heads_first(query=query, key=key, value=value)
    if attn_mask is not None:
        check_bool("attn_mask", attn_mask)
        check_term("attn_mask", attn_mask, call)
    if attn_bias is not None:
        check_tensor("attn_bias", attn_bias)
        check_term("attn_bias", attn_bias, call)
    options = Options(attn_bias, attn_mask, bool(is_causal), scale=_scale(softmax_scale), softcap=_cap(softcap))
    return run(call, options._replace(deterministic=bool(deterministic)))[0].transpose(1, 2)


def _check_four_axes(name: str, tensor: Tensor, layout: str) -> None:
    check_tensor(name, tensor)
    if tensor.ndim != 4:
        raise ValueError(f"{name} must be {layout}, but got shape {list(tensor.shape)}")


def _heads_first(**named: Tensor) -> Call:
    for name, tensor in named.items():
        _check_four_axes(name, tensor, "[B, L, H, D]")
    q, k, v = named.values()
    fits = k.shape[0] == q.shape[0] and k.shape[-1] == q.shape[-1] and v.shape[:-1] == k.shape[:-1]
    if not fits or q.shape[2] % max(k.shape[2], 1) != 0:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise ValueError(
            f"{', '.join(named)} must be [B, Lq, H, D], [B, Lk, Hkv, D] and [B, Lk, Hkv, Dv], with H a multiple of "
            f"Hkv, but got {shapes}"
        )
    return checked_qkv(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))


def _packed(*arguments: Any) -> Call:
    """FlashAttention's callers often pass the longest lengths as tensors."""
    longest: list[Any] = [int(own) if isinstance(own, Tensor) else own for own in arguments[5:]]
    return checked_varlen(*arguments[:5], *longest)


def _options(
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
        check_term("alibi_slopes", slopes := slopes.detach()[..., None, None], call)
    return Options(
        causal=bool(causal),
        window=window,
        scale=_scale(scale),
        softcap=_cap(softcap),
        dropout=checked_rate("dropout_p", dropout),
        slopes=slopes,
    )


def _scale(scale: float | None) -> float | None:
    return None if scale is None else as_number("softmax_scale", scale)


def _cap(softcap: float | None) -> float | None:
    return softcap if softcap is not None and as_number("softcap", softcap) > 0 else None


def _repeat_last(tensor: Tensor, times: int) -> Tensor:
    return tensor if times == 0 else torch.cat((tensor, tensor[-1:].expand(times, *tensor.shape[1:])))
