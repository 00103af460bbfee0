"""`flash_attn_with_kvcache`. It writes to its arguments, so only the attention within it is planned."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.compat.flash_attn._arguments import check_four_axes, options_of
from pullback.compat.flash_attn._cache_layout import CacheLayout, checked_layout
from pullback.compat.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from pullback.compat.flash_attn._rotary import checked_rotary
from pullback.ops.attention.checks import checked_qkv, with_options
from pullback.runtime.checks import check_device
from pullback.runtime.explain import is_explaining


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches, and attend to each sequence's keys there. Nothing gets a gradient.

    Args:
        q: `[B, Lq, H, D]`
        k_cache: `[rows, slots, Hkv, D]`, as is `v_cache`.
        k: `[B, new, Hkv, D]`, as is `v`. They go to the positions from `cache_seqlens` on.
        rotary_cos: `[positions, pairs]`, as is `rotary_sin`. They rotate k and q from position `cache_seqlens` on.
            Without `causal` or a window, all of q is at that one position.
        cache_seqlens: An int or `[B]`: the positions that are filled, left padding included. By default all.
        cache_batch_idx: `[B]`: each sequence's row. By default the first B.
        cache_leftpad: `[B]`: the position of each sequence's first key.
        block_table: `[B, pages]`: each sequence's rows, in order.
        num_splits: Ignored.

    Returns:
        `[B, Lq, H, Dv]`, or that and the log-sum-exp, `[B, H, Lq]`. An index out of bounds raises if the host can read
        it. On a GPU or in a compiled graph, the caches keep their contents and the results are NaN.
    """
    _check_tensors(q, k_cache, v_cache, k, v)
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens must be given with k and v, to say where they go")
    # Attention's own checks, on no keys, so that they come before the write.
    call = checked_qkv(*(x.transpose(1, 2) for x in (q, _no_keys(k_cache, q), _no_keys(v_cache, q))))
    options = options_of(call, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    has_window = with_options(call, options).has_window
    rotary = checked_rotary(rotary_cos, rotary_sin, rotary_interleaved, k)
    new, query_positions = 0 if k is None else k.shape[1], q.shape[1] if has_window else 1
    rotated = None if rotary is None else (max(new, query_positions), rotary.cos.shape[0])
    indices = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    layout, is_wrong = checked_layout(q, k_cache, new, *indices, rotated)

    if k is not None and v is not None:
        if rotary is not None:
            q, k = rotary.rotated(q, layout.positions(query_positions)), rotary.rotated(k, layout.positions(new))
        if torch.compiler.is_compiling() or not is_explaining():
            places = layout.places(new)
            for cache, tokens in ((k_cache, k), (v_cache, v)):
                cache[places] = tokens if is_wrong is None else cache[places].where(is_wrong, tokens)

    keys, values = layout.by_sequence(k_cache), layout.by_sequence(v_cache)
    settings: dict[str, Any] = {"softmax_scale": softmax_scale, "causal": causal, "window_size": window_size}
    settings |= {"softcap": softcap, "return_attn_probs": True}
    if layout.length is not None:
        results = flash_attn_func(q, keys, values, alibi_slopes=alibi_slopes, **settings)[:2]
    else:
        results = _attend_unevenly(q, keys, values, layout, settings, alibi_slopes)
    results = results[: 1 + bool(return_softmax_lse)]
    if is_wrong is not None:
        results = tuple([own.masked_fill(is_wrong, math.nan) for own in results])
    return results if return_softmax_lse else results[0]


def _attend_unevenly(
    q: Tensor, k: Tensor, v: Tensor, layout: CacheLayout, settings: dict[str, Any], slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows, end to end, are a varlen batch in which the unused slots before each sequence count as another one.

    Those have no queries, so they are never read. And each real sequence gets its own diagonal.
    """
    (batch, queries), room = q.shape[:2], k.shape[1]
    numbers = torch.arange(2 * batch + 1, device=q.device)
    spans = torch.stack((layout.starts, layout.ends), 1) + numbers[:batch, None] * room
    sequences = numbers // 2 * queries, F.pad(spans.flatten(), (1, 0)), queries, 2 * room
    if slopes is not None and slopes.ndim == 2:
        slopes = slopes[:, None].expand(-1, 2, -1).flatten(0, 1)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out, lse, _ = flash_attn_varlen_func(q, k, v, *sequences, alibi_slopes=slopes, **settings)
    return out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous()


def _no_keys(cache: Tensor, q: Tensor) -> Tensor:
    return cache[:1, :0].expand(q.shape[0], -1, -1, -1)


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    check_four_axes("q", q, "[B, L, H, D]")
    for name, tensor in (("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if tensor is not None or name.endswith("cache"):
            _check_like_q(name, tensor, q)
    fits = k_cache.shape[3] == q.shape[3] and v_cache.shape[:3] == k_cache.shape[:3] and 0 not in k_cache.shape
    if not fits or q.shape[2] % k_cache.shape[2] != 0:
        raise ValueError(
            f"k_cache and v_cache must be [rows, slots, Hkv, {q.shape[3]}] and [rows, slots, Hkv, Dv], not empty, with "
            f"q's {q.shape[2]} heads a multiple of Hkv, but got {list(k_cache.shape)} and {list(v_cache.shape)}"
        )
    if k is not None and v is not None:
        for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
            if list(tokens.shape) != (expected := [q.shape[0], k.shape[1], *cache.shape[2:]]):
                raise ValueError(f"{name} must be {expected} to fit q and {name}_cache, but got {list(tokens.shape)}")
            if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
                raise ValueError(f"{name}_cache must not be an expanded tensor, because {name} is written to it")


def _check_like_q(name: str, tensor: Any, q: Tensor) -> None:
    check_four_axes(name, tensor, "[rows, slots, Hkv, D]" if name.endswith("cache") else "[B, new, Hkv, D]")
    if tensor.dtype != q.dtype:
        raise TypeError(f"{name} must have q's dtype, {q.dtype}, but got {tensor.dtype}")
    check_device(name, tensor.device, "q's", q.device)
