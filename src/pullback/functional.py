"""Operators with the signatures of `torch.nn.functional`."""

import math
from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.api import attention, attention_varlen
from pullback.ops.attention.call import Call
from pullback.ops.attention.checks import Causal, check_term
from pullback.ops.attention.jagged import Sequences, has_jagged_lengths, nested_like
from pullback.ops.conv.api import convolve, convolve_transposed, fold, unfold
from pullback.ops.conv.checks import Padding, PerAxis
from pullback.runtime.checks import as_number, check_tensor, surely
from pullback.runtime.plan import planned
from pullback.runtime.softmax_checks import is_causal_bias

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "scaled_dot_product_attention",
    "unfold",
]


@planned
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on `pullback.attention`.

    A float `attn_mask` gets its gradient in its own shape, and `attn_mask` may be combined with `is_causal`.
    Jagged nested tensors go to `pullback.attention_varlen`, and the result has the query's offsets.
    """
    dropout_p = as_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be in [0, 1], but got {dropout_p!r}")
    is_nested = any(isinstance(own, Tensor) and own.is_nested for own in (query, key, value))
    attend = _attend_nested if is_nested else _attend_dense
    drops_all = dropout_p == 1
    out = attend(query, key, value, attn_mask, 0.0 if drops_all else dropout_p, is_causal, scale, enable_gqa)
    return out * 0 if drops_all else out


def _attend_nested(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not has_jagged_lengths(("query", "key", "value"), query, key, value):
        values = query.values(), key.values(), value.values()
        attn_mask = attn_mask.values() if isinstance(attn_mask, Tensor) and attn_mask.is_nested else attn_mask
        return nested_like(_attend_dense(*values, attn_mask, dropout, is_causal, scale, enable_gqa), query)
    if attn_mask is not None:
        raise ValueError("attn_mask must be None with jagged lengths. pullback.attention_varlen takes masks and biases")
    queries, keys = Sequences.of(query), Sequences.of(key)
    q, k, v = (own.transpose(0, 1) for own in (queries.tokens, keys.tokens, Sequences.of(value).tokens))
    q, k, v = (own.transpose(0, 1) for own in _broadcast(q, k, v, enable_gqa))
    bounds = queries.cu_seqlens, keys.cu_seqlens, queries.max_seqlen, keys.max_seqlen
    out = attention_varlen(q, k, v, *bounds, causal="top-left" if is_causal else False, scale=scale, dropout=dropout)
    return queries.unpacked(out, query)


def _attend_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be [..., L, D], but got shape {list(tensor.shape)}")
    q, k, v = _broadcast(query, key, value, enable_gqa)
    bias = mask = None
    causal: Causal = "top-left" if is_causal else False
    if is_causal_bias(attn_mask):
        causal = _alignment_of(attn_mask, q, k, is_causal)
    elif attn_mask is not None:
        check_tensor("attn_mask", attn_mask)
        check_term("attn_mask", attn_mask, Call(q, k, v))
        if attn_mask.dtype == torch.bool:
            mask = attn_mask
        elif attn_mask.is_floating_point():
            bias = attn_mask
        else:
            raise TypeError(f"attn_mask must be a bool or float tensor, but got {attn_mask.dtype}")
    out = attention(q, k, v, bias=bias, mask=mask, causal=causal, scale=scale, dropout=dropout)
    return out.squeeze(0) if max(query.ndim, key.ndim, value.ndim) == 2 else out


def _alignment_of(causal_bias: Any, q: Tensor, k: Tensor, is_causal: bool) -> Causal:
    lengths = (causal_bias.seq_len_q, causal_bias.seq_len_kv)
    if lengths != (q.shape[-2], k.shape[-2]):
        raise ValueError(f"attn_mask must be for lengths {(q.shape[-2], k.shape[-2])}, but is for {lengths}")
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a CausalBias")
    return "top-left" if causal_bias.variant.name == "UPPER_LEFT" else True


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """torch broadcasts the leading axes and the heads; `attention` takes only grouped heads."""
    if query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return query, key, value
    rank = max(query.ndim, key.ndim, value.ndim, 3)
    q, k, v = (x[(None,) * (rank - x.ndim)] for x in (query, key, value))
    shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
    leading = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        full, *others = [size for size in sizes if not surely(size == 1)] or sizes
        leading.append(full)
        if any(size != full for size in others):
            raise ValueError(f"the leading axes must broadcast together, but got {shapes}")

    kv_heads = math.lcm(k.shape[-3], v.shape[-3]) if k.shape[-3] != v.shape[-3] else k.shape[-3]
    heads = q.shape[-3] if enable_gqa or q.shape[-3] != 1 else kv_heads
    if not enable_gqa and any(x.shape[-3] not in (1, heads) for x in (k, v)):
        raise ValueError(f"key and value must have query's heads, or one, unless enable_gqa=True, but got {shapes}")
    k, v = (x if x.shape[-3] in (1, kv_heads) else x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    return q.expand(*leading, heads, -1, -1), k.expand(*leading, kv_heads, -1, -1), v.expand(*leading, kv_heads, -1, -1)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """torch's `conv1d`, with our input gradient, or all three passes if it is depthwise. Padding may be uneven."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """torch's `conv2d`, with our input gradient, or all three passes if it is depthwise. Padding may be uneven."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """torch's `conv3d`, with our input gradient, or all three passes if it is depthwise. Padding may be uneven."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """torch's `conv_transpose1d`, as `pullback.conv_backward_data` with the bias fused. Padding may be uneven."""
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """torch's `conv_transpose2d`, as `pullback.conv_backward_data` with the bias fused. Padding may be uneven."""
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """torch's `conv_transpose3d`, as `pullback.conv_backward_data` with the bias fused. Padding may be uneven."""
    return convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
