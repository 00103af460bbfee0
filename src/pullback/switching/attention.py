"""Switching the layers that call torch's attention, or write it out."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pullback.functional import scaled_dot_product_attention
from pullback.ops.attention.api import attention
from pullback.runtime import _torch_compat as compat
from pullback.runtime.trees import mapped
from pullback.switching import gains
from pullback.switching.code import names_used_by
from pullback.switching.layer import Catching, Layer, Verdict
from pullback.switching.pattern import KEEPS_WEIGHTS, Following
from pullback.switching.rules import operand, terms_of

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# With the last two, diffusers and transformers pick a function from a table.
_FUSED = {"scaled_dot_product_attention", "multi_head_attention_forward", "dispatch_attention_fn", INTERFACE}
_MATMULS = {"@", "matmul", "bmm", "baddbmm", "einsum"}
_OF_GRAD_MODE = {
    *("requires_grad", "retain_grad", "register_hook"),
    *("is_grad_enabled", "no_grad", "enable_grad", "set_grad_enabled"),
}
WANTS_WEIGHTS = "its weights are asked for, and our kernels store none"


def _fused(
    mode: Catching,
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    layer, (query, key, value) = mode.layer, map(operand, (query, key, value))
    if not layer.takes(
        None if gains.are_plain(query, key, value) and min(query.ndim, key.ndim) > 1 else gains.NOT_PLAIN
    ):
        return None
    scores = (*query.shape[:-1], key.shape[-2])
    if not layer.takes(
        gains.why_attention_loses(query, scores, "plain" if attn_mask is None else "masked", layer.always)
    ):
        return None
    terms = terms_of(attn_mask)
    if not layer.takes(None if gains.are_plain(*terms) else gains.NOT_PLAIN):
        return None
    if len(terms) > 1:
        options = {"causal": "top-left" if is_causal else False, "scale": scale, "dropout": dropout_p}
        out = mode.attempt("attention", attention, query, key, value, bias=terms, **options)
    else:
        tensors, named = (query, key, value, terms[0]), {"scale": scale, "enable_gqa": enable_gqa}
        out = mode.attempt("attention", scaled_dot_product_attention, *tensors, dropout_p, is_causal, **named)
    mode.note_dropout(out is not None and dropout_p > 0)
    return out if out is None or attn_mask is None else _in_torchs_layout(out, terms)


def _in_torchs_layout(out: Tensor, terms: list[Tensor]) -> Tensor:
    """Under a mask, torch's result does not follow q's layout, and a model's next `view` may rely on that."""
    if out.ndim != 4 or (out.is_cpu and any(own.requires_grad for own in terms)):
        return out.contiguous()
    return out.transpose(1, 2).contiguous().transpose(1, 2) if out.is_cuda and out.is_contiguous() else out


def _without_overrides(function: Any) -> Any:
    """A mode is handed such a function whole. This copy runs its body, whose calls the mode then sees."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    body = types.FunctionType(function.__code__, names, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


_multi_head_body = _without_overrides(F.multi_head_attention_forward)


def _multi_head(mode: Catching, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(operand, (args, kwargs))
    tensors = [own for own in (*args, *kwargs.values()) if isinstance(own, Tensor)]
    if not mode.layer.takes(None if gains.are_plain(*tensors) else gains.NOT_PLAIN):
        return None
    with mode:
        return _multi_head_body(*args, **kwargs)


class Attention(Layer):
    handlers: ClassVar[dict[Any, Any]] = {
        F.scaled_dot_product_attention: _fused,
        F.multi_head_attention_forward: _multi_head,
    }

    def __init__(self, module: nn.Module, always: bool) -> None:
        super().__init__(module, always)
        self.weights_are_read, self._calls_fused = False, not _FUSED.isdisjoint(names_used_by(module))
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        self._flag_place = names.index("output_attentions") if "output_attentions" in names else None
        self._opaque: str | None = None  # why its scores must be ordinary tensors
        if any("apply" in names_used_by(own) for own in (module, *filter(_is_softmax, module.modules()))):
            self._opaque = "it calls a custom autograd function"
        elif not {"checkpoint", "_gradient_checkpointing_func"}.isdisjoint(names_used_by(module)):
            self._opaque = "it checkpoints within its own forward"
        # transformers' layers return their weights always, and its models keep them only if asked to.
        self._drops_weights = (
            type(module).forward.__module__.startswith("transformers.") or "output_attentions" in names
        )
        self._was_asked = False
        self._heeds_grad_mode = any(map(_heeds_grad_mode, module.modules()))

    def mode(self, verdict: Verdict) -> Catching:
        steps = (own for own in self.module.children() if isinstance(own, (nn.Softmax, nn.Dropout)))
        is_hooked = any(map(_has_users_hook, steps))
        refusal = self._opaque or (WANTS_WEIGHTS if is_hooked else None)
        return Following(self, refusal, self._drops_weights, self._heeds_grad_mode, verdict.dead_ends)

    def is_asked_for_weights(self, flag: Any, kwargs: dict[str, Any], stores_them: bool) -> bool:
        """In transformers' ways. Some of its models tell no layer, and only collect the results with hooks."""
        if flag or kwargs.get(
            "output_attentions", getattr(getattr(self.module, "config", None), "output_attentions", 0)
        ):
            return True
        if not stores_them or torch.compiler.is_compiling():
            return False
        if compat.backward_number() < 0:  # a checkpoint repeats the call with nothing collecting
            self._was_asked = _has_users_hook(self.module) or any("attentions" in name for name in _collected())
        return self._was_asked

    def refusal(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if not self._calls_fused and compat.is_compiler_active():
            return "torch.compile fuses written-out attention in its own way"
        module, place = self.module, self._flag_place
        flag = args[place] if place is not None and place < len(args) else None
        if self.is_asked_for_weights(flag, kwargs, self._drops_weights):
            return WANTS_WEIGHTS
        if isinstance(module, nn.MultiheadAttention) and _has_fast_path(module, args, kwargs):
            return "torch has a fused path for inference"
        if torch.compiler.is_compiling() or not self.weights_are_read or self.may_be_checkpointed():
            return None
        self.moved = None
        return KEEPS_WEIGHTS


def _is_softmax(module: nn.Module) -> bool:
    return "softmax" in type(module).__name__.lower()


def _heeds_grad_mode(module: nn.Module) -> bool:
    """A projection never sees the scores, and torch's attention asks only for its path for inference."""
    is_harmless = hasattr(module, "in_features") or type(module).forward is nn.MultiheadAttention.forward
    return not (is_harmless or _OF_GRAD_MODE.isdisjoint(names_used_by(module)))


def _has_users_hook(module: nn.Module) -> bool:
    homes = (str(getattr(hook, "__module__", "")) for hook in module._forward_hooks.values())
    return not all(home.startswith(("torch.", "transformers.", "deepspeed.")) for home in homes)


def _collected() -> Any:
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return (None if capturing is None else capturing._active_collector.get()) or ()


def _has_fast_path(module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A mode would turn it off, and nested tensors work only there."""
    tensors = [own for own in (*args, *kwargs.values(), *module.parameters()) if isinstance(own, Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(own.requires_grad for own in tensors)
    return module.batch_first and not (module.training or needs_gradient or torch.is_autocast_enabled())


def attends(module: nn.Module) -> bool:
    if type(module).__module__.startswith("pullback."):
        return False
    names = names_used_by(module)
    has_softmax = any("softmax" in name.lower() for name in names) or any(map(_is_softmax, module.children()))
    return (has_softmax and not _MATMULS.isdisjoint(names)) or not _FUSED.isdisjoint(names)


def attention_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The innermost: a mode around a whole model that takes a softmax of its logits would slow all of it."""
    found = {name: module for name, module in model.named_modules() if attends(module)}
    outer = {".".join(name.split(".")[:depth]) for name in found if name for depth in range(name.count(".") + 1)}
    return ((name, module) for name, module in found.items() if name not in outer)
