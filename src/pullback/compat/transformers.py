"""`attn_implementation="pullback"` for Hugging Face transformers."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from pullback.compat._causal_mask import CausalMask
from pullback.compat._documents import bounds_for, longest, same_document, with_documents
from pullback.ops.attention.api import attention, attention_varlen
from pullback.ops.attention.terms import RelativeBias
from pullback.runtime._torch_compat import is_exporting
from pullback.switching.layer import layer_of
from pullback.switching.rules import terms_of

__all__ = ["register"]

# Arguments with which a model changes what attention computes, and which would otherwise be ignored in silence.
_UNSUPPORTED = {
    "cache": "a paged cache",
    "head_mask": "a head mask",
    "indices": "keys chosen by an indexer",
    "block_indices": "blocks chosen by an indexer",
}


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

    vet, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(vet)
    def vet_pullback_too(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == "pullback":
            _check_model(model)
            for table in _layer_tables(model):
                table.setdefault("pullback", functools.partial(_refuse, next(iter(table.values()))))
        return vet(model, requested_attention, *args, **kwargs)

    @functools.wraps(switch)
    def switch_every_layer(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        # transformers passes over a model that it cannot switch, and some releases over copies of the config.
        for part, requested in _requests(model, model.config, attn_implementation):
            if requested == "pullback" and not can_serve(part, isinstance(part, PreTrainedModel)):
                _refuse(type(part))
        switch(model, attn_implementation, *args, **kwargs)
        for part, requested in _requests(model, model.config, attn_implementation):
            if _has_config(part) and "pullback" in (requested, part.config._attn_implementation):
                part.config._attn_implementation_internal = requested

    PreTrainedModel.get_correct_attn_implementation = vet_pullback_too
    PreTrainedModel.set_attn_implementation = switch_every_layer


def _has_config(module: Any) -> bool:
    return hasattr(getattr(module, "config", None), "_attn_implementation")


def _requests(module: Any, config: Any, request: Any) -> Iterator[tuple[Any, str | None]]:
    """Each module, and what `request`, a name or a dict by sub-config, asks of it."""
    if _has_config(module):
        config, request = _request_of(module.config, config, request) or (config, request)
    yield module, request.get("", config._attn_implementation) if isinstance(request, dict) else request
    for child in module.children():
        yield from _requests(child, config, request)


def _request_of(wanted: Any, config: Any, request: Any) -> tuple[Any, Any] | None:
    """`wanted` and its part of the request, if it is `config` or lies within it."""
    if wanted is config:
        return config, request
    parts = [
        (part, request.get(key, part._attn_implementation) if isinstance(request, dict) else request)
        for key in config.sub_configs
        if (part := getattr(config, key, None)) is not None
    ]
    found = (_request_of(wanted, *part) for part in parts)
    return next(filter(None, found), None)


def can_serve(module: Any, is_model: bool) -> bool:
    """Whether this module of a model, or this model within another, lets the whole take our implementation."""
    has_own_class = any(type(module) in table.values() for table in _layer_tables(module))
    return not has_own_class and (not is_model or _takes_sdpa_masks(module))


def _check_model(model: Any) -> None:
    """transformers vets only its own implementations.

    A model that it would refuse for both SDPA and FlexAttention takes these masks for eager ones, and sees the future.
    """
    if not _takes_sdpa_masks(model):
        _refuse(type(model))


def _layer_tables(module: Any) -> list[dict[str, Any]]:
    """Some layers, such as SAM's, have a class for each implementation, and never ask the attention interface."""
    names = vars(sys.modules[type(module).__module__]) if type(module).__module__.startswith("transformers.") else {}
    return [table for name, table in names.items() if name.endswith("_ATTENTION_CLASSES")]


def _refuse(kind: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f'{kind.__name__} does not support attn_implementation="pullback", which needs '
        "transformers' attention interface and its support for SDPA or FlexAttention. Use pullback.accelerate(model)"
    )


def _takes_sdpa_masks(model: Any) -> bool:
    library_classes = [cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")]
    # Models with capped scores or sinks turn SDPA down, which has neither.
    return (model._supports_sdpa or model._supports_flex_attn) and all(
        cls._can_set_attn_implementation() for cls in library_classes if hasattr(cls, "_can_set_attn_implementation")
    )


def _make_mask(*, q_length: int, **options: Any) -> Any:
    """SDPA's bool mask. A causal one is never left out, for a layer need not know that it is causal."""
    from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

    if isinstance(options.get("attention_mask"), CausalMask):  # an outer model made it; a 4D tensor would pass too
        return options["attention_mask"]
    if options.get("mask_function") is bidirectional_mask_function and options.get("attention_mask") is not None:
        # Padding alone. One expanded row is a key-only mask, which costs less than asking the GPU if it is needed.
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(q_length=1, **options).expand(-1, -1, q_length, -1)
    has_padding, device = options.get("attention_mask") is not None, options.get("device", "cpu")
    shape = options["batch_size"], 1, q_length, options["kv_length"]
    if _is_sliding_window(q_length, options):
        padding = options["attention_mask"][:, None, None].bool() if has_padding else None
        mask = CausalMask(shape, device, options["local_size"] - 1, padding)
    else:
        mask = sdpa_mask(q_length=q_length, **options)
    # A single query is decoding: it sees the whole cache.
    if mask is None and options.get("allow_is_causal_skip", True) and q_length > 1:
        mask = CausalMask(shape, device)
    chunk = getattr(options.get("config"), "attention_chunk_size", None)
    return with_documents(mask, has_padding, chunk if chunk == options.get("local_size") else None)


def _is_sliding_window(q_length: int, options: dict[str, Any]) -> bool:
    """A causal one that hides something, with no cached keys. transformers forbids the skip if a model adds a rule."""
    size, config, padding = options.get("local_size"), options.get("config"), options.get("attention_mask")
    if size is None or not options.get("allow_is_causal_skip", True) or is_exporting():
        return False
    if size != getattr(config, "sliding_window", None) or size == getattr(config, "attention_chunk_size", None):
        return False
    starts_at_0 = all(type(own := options.get(name, 0)) is int and own == 0 for name in ("q_offset", "kv_offset"))
    fits = padding is None or padding.shape == (options["batch_size"], q_length)
    return starts_at_0 and fits and 1 < size <= q_length == options["kv_length"]


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
) -> Any:
    """A layer of `accelerate`'s may hand the call back."""
    if (choose := getattr(layer_of(module), "attend", None)) is None:
        return _on_kernels(module, query, key, value, attention_mask, *more, **options)
    return choose(_on_kernels, module, query, key, value, attention_mask, *more, **options)


def _on_kernels(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | CausalMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | RelativeBias | None = None,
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

    bounds = bounds_for(module, query, key, attention_mask, options)
    window = None
    if attention_mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal) and query.shape[-2] > 1
    elif isinstance(attention_mask, CausalMask):
        causal = attention_mask.describes(query, key)
        window = (attention_mask.left, 0) if causal and attention_mask.left is not None else None
        attention_mask = attention_mask.padding if causal else attention_mask.built()
    else:
        causal = False  # the mask holds that itself
    keywords: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "dropout": dropout, "sinks": s_aux}
    keywords["window"] = window

    if bounds is not None and attention_mask is None and position_bias is None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        most = longest(options.get("max_length_q"), bounds, q.shape[0])
        out = attention_varlen(q, k, v, bounds, bounds, most, most, causal=bool(causal), **keywords)
        return out.unflatten(0, (query.shape[0], query.shape[2])).contiguous(), None
    # These masks and biases go by position in the row, where the varlen kernel's go by position in a document.
    documents = None if bounds is None else same_document(bounds, query)
    is_bool = attention_mask is not None and attention_mask.dtype == torch.bool
    out = attention(
        query,
        key,
        value,
        bias=(position_bias, *([] if is_bool else terms_of(attention_mask))),
        mask=(attention_mask if is_bool else None, documents),
        causal="top-left" if causal else False,
        **keywords,
    )
    return out.transpose(1, 2).contiguous(), None
