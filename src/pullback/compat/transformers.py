"""`attn_implementation="pullback"` for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.api import attention

__all__ = ["register"]

# Arguments with which a model changes what attention computes, and which would otherwise be ignored in silence.
_UNSUPPORTED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "cache": "a paged cache",
    "head_mask": "a head mask",
}


def register() -> None:
    """Make `attn_implementation="pullback"` available to every model that uses transformers' attention interface."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError("pullback.compat.transformers needs transformers 5.17 or later") from error

    AttentionInterface.register("pullback", _attend)
    # Without a mask function, transformers drops the padding. This one gives a bool mask, sliding windows included,
    # and leaves plain padding as an expanded view, which the kernels take for a key-only mask.
    AttentionMaskInterface.register("pullback", sdpa_mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, meaning in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} passes {name}, but attn_implementation="pullback" does not support {meaning}'
            )
    if options.get("output_attentions"):
        raise NotImplementedError(
            'output_attentions=True needs attn_implementation="eager": pullback stores no weights'
        )

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds the causality itself, and a single query is decoding: it sees the whole cache.
    causal = is_causal and attention_mask is None and query.shape[-2] > 1
    is_bool = attention_mask is not None and attention_mask.dtype == torch.bool
    out = attention(
        query,
        key,
        value,
        bias=(position_bias, None if is_bool else attention_mask),
        mask=attention_mask if is_bool else None,
        causal="top-left" if causal else False,
        scale=scaling,
        dropout=dropout,
    )
    return out.transpose(1, 2).contiguous(), None
