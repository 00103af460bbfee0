"""A layer that `accelerate` has reached through transformers' attention interface."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pullback.compat import transformers as interface
from pullback.compat._causal_mask import CausalMask
from pullback.compat._documents import bounds_for
from pullback.ops.attention.bitmask import unexpanded
from pullback.ops.attention.terms import RelativeBias
from pullback.runtime import _torch_compat as compat
from pullback.switching import gains
from pullback.switching.attention import WANTS_WEIGHTS, Attention
from pullback.switching.code import names_used_by
from pullback.switching.deferred import computed
from pullback.switching.layer import outside_modes, why_torch_must_see_its_calls

LEAST_RELATIVE_LENGTH = 2048  # under this a dense bias is small, and `sm90` takes only that


class InterfaceLayer(Attention):
    """What does not gain goes back to the `implementation` that the model had."""

    def __init__(self, module: nn.Module, always: bool, implementation: str) -> None:
        from transformers import AttentionInterface

        super().__init__(module, always or implementation == "pullback")
        self._drops_weights = implementation == "eager"
        self.implementation = implementation
        self._theirs = AttentionInterface()["sdpa"] if implementation == "sdpa" else eager_function_of(module)
        self._adds_biases = "relative_position_bias" in names_used_by(module)  # to its mask, as Swin does
        makes_bias = inspect.signature(getattr(module, "compute_bias", lambda: None)).parameters
        self._is_like_t5 = "past_seen_tokens" in makes_bias and hasattr(module, "has_relative_attention_bias")

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_like_t5 and args and kwargs.get("position_bias", ...) is None:
            kwargs = kwargs | {"position_bias": self._first_bias(args[0], kwargs)}
        if self._adds_biases and not compat.is_compiler_active():
            return super().run(args, kwargs)
        return self.original(*args, **kwargs)

    def attend(self, ours: Callable[..., Any], module: Any, *tensors: Any, **options: Any) -> Any:
        """`tensors` are q, k, v and the mask. Decoding is bound by the host, so a small call goes back at once."""
        if self._is_like_t5:
            options["position_bias"] = _as_term(options.get("position_bias"), *tensors[:2])
        result = None
        if self.takes(self._why_it_loses(module, tensors, options) or self._why_not(tensors, options)):
            with contextlib.nullcontext() if torch.compiler.is_compiling() else outside_modes() as mode:
                result = (mode or self).attempt("attention", ours, module, *tensors, **options)
        return result or self._hand_back(module, *tensors, **options)

    def _why_it_loses(self, module: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        if compat.is_exporting():  # a look at the sizes would add guards
            return why_torch_must_see_its_calls()
        q, k, _, mask = tensors[:4]
        has_term = options.get("position_bias") is not None or options.get("s_aux") is not None
        has_mask = mask is not None and not (isinstance(mask, CausalMask) and mask.left is None)
        kind: gains.Kind = "masked" if has_term or has_mask or self.implementation != "sdpa" else "plain"
        reason = gains.why_attention_loses(q, (*q.shape[:-1], k.shape[-2]), kind, self.always, is_handed_over=True)
        try:  # whether documents are kept apart must not depend on their size
            return reason if reason is None or bounds_for(module, q, k, mask, options) is None else None
        except (ValueError, NotImplementedError):
            return reason

    def _why_not(self, tensors: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        if self.is_asked_for_weights(None, options, self._drops_weights):
            return WANTS_WEIGHTS
        return why_torch_must_see_its_calls() if gains.are_plain(*tensors[:3]) else gains.NOT_PLAIN

    def _hand_back(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *more: Any, **options: Any) -> Any:
        if isinstance(bias := options.get("position_bias"), RelativeBias):
            options["position_bias"] = bias.table.unfold(-1, k.shape[-2], 1).flip(-2)
        if isinstance(mask, CausalMask):
            if self.implementation == "sdpa" and mask.left is None and mask.describes(q, k):
                return self._theirs(module, q, k, v, None, *more, **options | {"is_causal": True})
            mask = mask.built()
        if self.implementation != "sdpa" and mask is not None and mask.dtype == torch.bool:
            mask = torch.where(unexpanded(mask), q.new_zeros(()), torch.finfo(q.dtype).min).expand(mask.shape)
        return self._theirs(module, q, k, v, computed(mask), *more, **options)

    def _first_bias(self, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
        """The layers of a T5 stack pass on what the first was given. Tensors, unlike our terms, survive checkpointing.

        An empty one stands for the zeros of cross-attention, and a single row for a `RelativeBias`.
        """
        module, length = self.module, hidden.shape[1]
        if module.config._attn_implementation != "pullback":
            return None
        if not module.has_relative_attention_bias:
            return hidden.new_empty(0)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is not None and (cache.is_compileable or cache.get_seq_length(module.layer_idx) > 0):
            return None
        if length < LEAST_RELATIVE_LENGTH or kwargs.get("key_value_states") is not None:
            return None
        scores = module.relative_attention_bias.weight.shape[1], length, length
        if gains.why_attention_loses(hidden[..., :1], scores, "masked", self.always, is_handed_over=True):
            return None
        row: Tensor = module.compute_bias(1, 2 * length - 1, device=hidden.device, past_seen_tokens=length - 1)
        return row.contiguous()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        interface.register()  # the process may be a new one


def _as_term(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | RelativeBias | None:
    if bias is None or bias.ndim == 1:
        return None
    is_table = q.shape[-2] > 1 and bias.shape[-2:] == (1, q.shape[-2] + k.shape[-2] - 1)
    return RelativeBias(bias.squeeze(-2)) if is_table else bias


def eager_function_of(module: nn.Module) -> Any:
    """The one that its forward gives to the interface as the default, or None."""
    methods = (inspect.unwrap(vars(own)["forward"]) for own in type(module).__mro__ if "forward" in vars(own))
    named = (
        own.__globals__.get(name) for own in methods for name in own.__code__.co_names if "eager_attention" in name
    )
    return next(named, None)
