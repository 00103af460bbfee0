"""`attn_implementation="pullback"` for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from pullback.ops.attention.api import attention

__all__ = ["register"]

# Arguments with which a model changes what attention computes, and which would otherwise be ignored in silence.
_UNSUPPORTED = {
    "cache": "a paged cache",
    "head_mask": "a head mask",
    "indices": "keys chosen by an indexer",
    "block_indices": "blocks chosen by an indexer",
}
# These rely on the mask for causality, though they claim to work without one.
_NEED_A_CAUSAL_MASK = ("doge", "umt5")


def register() -> None:
    """Make `attn_implementation="pullback"` available. A model that cannot use it is refused when it is built."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError("pullback.compat.transformers needs transformers 5.17 or later") from error
    if "pullback" in AttentionInterface():
        return
    AttentionInterface.register("pullback", _attend)
    # Without a mask function, transformers drops the padding.
    AttentionMaskInterface.register("pullback", _make_mask)

    # transformers vets only its own implementations. A model that it would refuse for both SDPA and FlexAttention
    # takes these masks for eager ones, and sees future tokens.
    vet = PreTrainedModel.get_correct_attn_implementation

    def vet_pullback_too(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == "pullback" and not _takes_sdpa_masks(model):
            raise ValueError(
                f'{type(model).__name__} does not support attn_implementation="pullback", which needs '
                "transformers' attention interface and its support for SDPA or FlexAttention"
            )
        return vet(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = vet_pullback_too


def _takes_sdpa_masks(model: Any) -> bool:
    library_classes = [cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")]
    # Models with capped scores or sinks turn SDPA down, which has neither.
    return (model._supports_sdpa or model._supports_flex_attn) and all(
        cls._can_set_attn_implementation() for cls in library_classes if hasattr(cls, "_can_set_attn_implementation")
    )


def _make_mask(*, q_length: int, **options: Any) -> Any:
    """SDPA's bool mask, or None where the module's own causality says it all."""
    from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

    if options.get("mask_function") is bidirectional_mask_function and options.get("attention_mask") is not None:
        # Padding alone. One expanded row is a key-only mask, which costs less than asking the GPU if it is needed.
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(q_length=1, **options).expand(-1, -1, q_length, -1)
    if getattr(options.get("config"), "model_type", None) in _NEED_A_CAUSAL_MASK:
        options["allow_is_causal_skip"] = False
    return sdpa_mask(q_length=q_length, **options)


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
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
        softcap=softcap or None,
        dropout=dropout,
        sinks=s_aux,
    )
    return out.transpose(1, 2).contiguous(), None
