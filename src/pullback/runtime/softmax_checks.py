"""Checks of what a softmax takes: a scale, biases, masks and the bounds of packed sequences."""

from typing import Any

import torch
from torch import Tensor

from pullback.runtime.checks import FLOAT_DTYPES, as_number, check_device, check_index_dtype, check_tensor

MAX_TERMS = 3
MAX_SCALE = 34 * 10**37  # as a float, torch.compile(dynamic=True) would make it a symbol


def checked_scale(scale: float) -> float:
    if not -MAX_SCALE < (scale := as_number("scale", scale)) < MAX_SCALE:
        raise ValueError(f"scale must be finite in float32, but got {scale}")
    return scale


def named_terms(kind: str, given: object) -> list[tuple[str, Any]]:
    if not isinstance(given, (tuple, list)):
        return [] if given is None else [(kind, given)]
    named = [(f"{kind}[{place}]", term) for place, term in enumerate(given) if term is not None]
    if len(named) > MAX_TERMS:
        raise ValueError(f"{kind} takes at most {MAX_TERMS} tensors, but got {len(named)}")
    return named


def is_causal_bias(value: object) -> bool:
    """torch's CausalBias passes for a float tensor, but holds no values. Importing its class would take seconds."""
    return type(value).__name__ == "CausalBias"


def _check_values(name: str, term: Tensor) -> None:
    check_tensor(name, term)
    if is_causal_bias(term):
        raise TypeError(f"{name} must hold values, but got a CausalBias. Pass causal instead")


def check_bias(name: str, bias: Tensor) -> None:
    _check_values(name, bias)
    if bias.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, but got {bias.dtype}. Pass a bool tensor as mask"
        )


def check_bool(name: str, mask: Tensor) -> None:
    _check_values(name, mask)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"{name} must be a bool tensor (True keeps), but got {mask.dtype}. "
            "Pass an additive mask as bias, or a mask of 0 and 1 as mask.bool()"
        )


def check_cu_seqlens(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, device: torch.device) -> None:
    """All but their values."""
    for name, bounds in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_tensor(name, bounds)
        check_index_dtype(name, bounds.dtype)
        if bounds.ndim != 1 or bounds.shape[0] < 1:
            raise ValueError(f"{name} must be [B + 1], starting with 0, but got shape {list(bounds.shape)}")
        if not bounds.is_cpu:
            check_device(name, bounds.device, "the queries'", device)
    if cu_seqlens_k.shape != cu_seqlens_q.shape or cu_seqlens_k.device != cu_seqlens_q.device:
        raise ValueError(
            f"cu_seqlens_k must have cu_seqlens_q's shape and device, {list(cu_seqlens_q.shape)} on "
            f"{cu_seqlens_q.device}, but got {list(cu_seqlens_k.shape)} on {cu_seqlens_k.device}"
        )
