"""FlashAttention 2's functions of separate q, k and v."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pullback.compat.flash_attn._arguments import heads_first, options_of, results_of, varlen_call
from pullback.runtime.plan import planned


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
    call = heads_first(q=q, k=k, v=v)
    options = options_of(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return results_of(call, options, return_attn_probs)


@planned
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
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
        raise NotImplementedError("block_table must be None: only flash_attn_with_kvcache reads paged caches")
    call = varlen_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = options_of(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return results_of(call, options, return_attn_probs)
