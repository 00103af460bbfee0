"""Stands in for Uni-Fold's fork of FlashAttention, and for dynamic-mask attention."""

from typing import Any

import torch
from torch import Tensor

from pullback.compat.flash_attn._arguments import (
    cap_of,
    check_four_axes,
    heads_first,
    results_of,
    scale_of,
    varlen_call,
)
from pullback.ops.attention.checks import Options, check_term, checked_rate
from pullback.runtime.checks import check_float_dtype, check_tensor
from pullback.runtime.plan import planned
from pullback.runtime.sizes import ceil_div
from pullback.runtime.softmax_checks import check_bool


@planned
def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[total, H, D]`, as Uni-Fold calls it.

    `attn_mask` is additive, `[B, H or 1, Lq or 1, Lk]`. `attn_bias` is `[n, H, Lq, Lk]`, and sequence b uses entry
    `b % n`. Both get their gradients. `causal` aligns the first query with the first key, as FlashAttention 1 did.
    """
    terms = {name: own for name, own in (("attn_mask", attn_mask), ("attn_bias", attn_bias)) if own is not None}
    for name, term in terms.items():
        check_four_axes(name, term, "[B or n, H, Lq, Lk]")
        check_float_dtype(name, term.dtype)
        max_seqlen_q, max_seqlen_k = _traceable(max_seqlen_q, term.shape[2]), _traceable(max_seqlen_k, term.shape[3])
    call = varlen_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    for name, term in terms.items():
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
        scale=scale_of(softmax_scale),
        dropout=checked_rate("dropout_p", dropout_p),
    )
    return results_of(call, options, return_attn_probs)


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
    return_attn_probs: bool | None = None,
) -> Any:
    """Attention over `[B, L, H, D]`, with a bool mask and a bias, each `[B or 1, H or Hkv or 1, Lq or 1, Lk or 1]`."""
    call = heads_first(query=query, key=key, value=value)
    if attn_mask is not None:
        check_bool("attn_mask", attn_mask)
        check_term("attn_mask", attn_mask, call)
    if attn_bias is not None:
        check_tensor("attn_bias", attn_bias)
        check_term("attn_bias", attn_bias, call)
    options = Options(attn_bias, attn_mask, bool(is_causal), scale=scale_of(softmax_scale), softcap=cap_of(softcap))
    return results_of(call, options._replace(deterministic=bool(deterministic)), return_attn_probs)


def _traceable(longest: int | Tensor, size: int) -> int | Tensor:
    """A compiler cannot compare a tensor's value with a term's size, which it must equal anyway."""
    return size if isinstance(longest, Tensor) and torch.compiler.is_compiling() and size > 1 else longest


def _repeat_last(tensor: Tensor, times: int) -> Tensor:
    return tensor if times == 0 else torch.cat((tensor, tensor[-1:].expand(times, *tensor.shape[1:])))
