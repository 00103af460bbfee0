"""Stands in for `cuequivariance_torch.triangle_attention`."""

import torch
from torch import Tensor

from pullback.ops.attention.api import attention
from pullback.runtime.checks import check_device, check_float_dtype, check_index_dtype, check_tensor
from pullback.runtime.plan import fixed, planned

MASKED = 10**9  # what a masked score loses


@planned
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """Attention in each of N rows, which share a bias. A tensor with fewer than five axes gains leading ones.

    Args:
        q: `[B, N, H, Q, D]`
        k: `[B, N, H, K, D]`, as is `v`.
        bias: `[B, 1, H, Q, K]`, in any float dtype.
        mask: `[B, N, 1, 1, K]`, in any dtype. Scores lose 1e9 where it is 0. So a row with every key masked averages
            its values, unless it is in float64.
        scale: By default `1 / sqrt(D)`.
        return_aux: Must be False.
        kv_lengths: `[B, N, 1, 1, 1]` ints, in place of `mask`: how many keys each row keeps. With none it gives zeros.

    Returns:
        `[B, N, H, Q, D]`, always with five axes.
    """
    if return_aux:
        raise NotImplementedError("return_aux must be False. pullback.attention(return_lse=True) gives the log-sum-exp")
    if mask is not None and kv_lengths is not None:
        raise ValueError("mask and kv_lengths must not both be given")
    q, k = _with_five_axes("q", q), _with_five_axes("k", k)
    (batch, rows, heads, queries, size), keys = q.shape, k.shape[3]
    k, v = (_checked(name, x, "B, N, H, K, D", (batch, rows, heads, keys, size), q) for name, x in (("k", k), ("v", v)))
    bias = _checked("bias", bias, "B, 1, H, Q, K", (batch, 1, heads, queries, keys), q)
    check_float_dtype("bias", bias.dtype)
    penalty = kept = None
    if mask is not None:
        mask = _checked("mask", mask, "B, N, 1, 1, K", (batch, rows, 1, 1, keys), q)
        # A bool mask would give zeros and no gradients for a row with no key, unlike the original's reference.
        penalty = mask.to(torch.bool).to(torch.float32).sub_(1).mul_(MASKED)
    if kv_lengths is not None:
        kv_lengths = _checked("kv_lengths", kv_lengths, "B, N, 1, 1, 1", (batch, rows, 1, 1, 1), q)
        check_index_dtype("kv_lengths", kv_lengths.dtype)
        kept = torch.arange(fixed(keys), device=q.device) < kv_lengths
    return attention(q, k, v, bias=(penalty, bias), mask=kept, scale=scale)


def _with_five_axes(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor)
    if tensor.ndim > 5:
        raise ValueError(f"{name} must have at most 5 axes, but got shape {list(tensor.shape)}")
    return tensor if tensor.ndim == 5 else tensor[(None,) * (5 - tensor.ndim)]


def _checked(name: str, given: Tensor, layout: str, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """Nothing broadcasts, as in the original: a bias of `[B, H, Q, K]` would pass for `[1, N, H, Q, K]`."""
    tensor = _with_five_axes(name, given)
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must be [{layout}], here {list(shape)}, but got {list(given.shape)}")
    check_device(name, tensor.device, "q's", q.device)
    return tensor
