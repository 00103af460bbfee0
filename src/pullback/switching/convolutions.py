"""Switching a model's convolutions."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pullback.ops.conv.api import convolve, convolve_transposed
from pullback.runtime import _torch_compat as compat
from pullback.runtime.trees import leaves, mapped
from pullback.switching import gains
from pullback.switching.causal import CausalFilter, is_causal_filter
from pullback.switching.code import names_used_by
from pullback.switching.layer import Catching, Layer, check_model, layer_of

_RANKS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_TRANSPOSED_RANKS = {torch.conv_transpose1d: 1, torch.conv_transpose2d: 2, torch.conv_transpose3d: 3}
_NAMES = {function.__name__ for function in (*_RANKS, *_TRANSPOSED_RANKS)}


def _convolve(
    mode: Catching,
    func: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    settings = stride, padding, dilation, groups
    return _attempt(mode, convolve, _RANKS[func], (input, _plain(weight), bias), settings, groups)


def _convolve_transposed(
    mode: Catching,
    func: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    settings = stride, padding, output_padding, groups, dilation
    return _attempt(mode, convolve_transposed, _TRANSPOSED_RANKS[func], (input, _plain(weight), bias), settings, groups)


def _attempt(mode: Catching, ours: Any, rank: int, tensors: Any, settings: tuple[Any, ...], groups: int) -> Any:
    transposed = ours is convolve_transposed
    if (kind := _kind_taken(mode.layer, rank, tensors, settings[0], groups, transposed)) is None:
        return None
    if kind == gains.DEPTHWISE and not transposed and is_causal_filter(*tensors[:2], *settings[:3]):
        return mode.attempt("convolution (causal)", CausalFilter(*tensors).padded)
    return mode.attempt(f"convolution ({kind})", ours, rank, *tensors, *settings)


def _kind_taken(layer: Layer, rank: int, tensors: Any, stride: Any, groups: int, transposed: bool) -> str | None:
    """None for a call that stays with torch."""
    if not layer.takes(None if gains.are_plain(*tensors) else gains.NOT_PLAIN):
        return None
    if len(shape := tensors[1].shape) != rank + 2:
        return None
    channels = (shape[0], shape[1] * groups) if transposed else (shape[1] * groups, shape[0])
    strides = stride if isinstance(stride, (tuple, list)) else [stride]
    kind = gains.kind_of_convolution(channels, shape[2:], strides, groups, transposed)
    refusal = kind and gains.why_convolution_loses(tensors[0], math.prod(shape[2:]), kind, layer.always)
    return kind if layer.takes(refusal) else None


class Convolution(Layer):
    handlers: ClassVar[dict[Any, Any]] = dict.fromkeys(_RANKS, _convolve) | dict.fromkeys(
        _TRANSPOSED_RANKS, _convolve_transposed
    )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch's own forward makes one known call. Catching it with a mode would cost as much as our whole forward."""
        if compat.is_compiler_active() or compat.has_modes() or kwargs or len(args) != 1 or self._earlier is not None:
            return super().run(args, kwargs)
        if (rank := compat.rank_of_plain_convolution(module := self._module())) is None:
            return super().run(args, kwargs)
        tensors, result = (args[0], _plain(module.weight), module.bias), None
        if kind := _kind_taken(self, rank, tensors, module.stride, module.groups, transposed=False):
            settings = module.stride, module.padding, module.dilation, module.groups
            result = self.attempt(f"convolution ({kind})", convolve, rank, *tensors, *settings)
        return module._conv_forward(*tensors) if result is None else result


class _Owner(Layer):
    """A module that convolves with a child's weight itself, as Mamba's mixer does.

    A mode would slow each step of its scan. So while it runs, that weight is of a class that catches the call.
    """

    is_listed = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compat.is_compiler_active():
            return self.original(*args, **kwargs)
        lent = [child for child in self.module.children() if _can_lend(child)]
        for child in lent:
            vars(child)["weight"] = _Weight.of(_plain(child.weight), layer_of(child))
        try:
            return self.original(*args, **kwargs)
        finally:
            for child in lent:
                vars(child).pop("weight", None)


def _can_lend(child: nn.Module) -> bool:
    """An offloaded weight arrives only later, and a parametrized one is computed by each read."""
    weight = child._parameters.get("weight")
    return isinstance(layer_of(child), Convolution) and type(weight) is nn.Parameter and not weight.is_meta


class _Weight(Tensor):
    plain: Tensor
    layer: Any
    _KEPT_BY = frozenset(("squeeze", "unsqueeze", "view", "reshape", "__getitem__", "to", "float", "contiguous"))

    @staticmethod
    def of(plain: Tensor, layer: Any) -> "_Weight":
        weight = plain.as_subclass(_Weight)
        weight.plain, weight.layer = plain, layer
        return weight

    @classmethod
    @compat.compiled_only_inline
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = next(own.layer for own in leaves((args, kwargs)) if isinstance(own, _Weight))
        result = Catching(layer).__torch_function__(func, types, *mapped(_plain, (args, kwargs)))
        return cls.of(result, layer) if func.__name__ in cls._KEPT_BY and isinstance(args[0], _Weight) else result


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, _Weight) else value


def is_torchs_convolution(module: nn.Module) -> bool:
    return isinstance(module, compat.ConvNd) and not type(module).forward.__module__.startswith("pullback.")


def kind_of(module: Any) -> str | None:
    # Not module.weight: reading that would advance a spectral norm.
    if not is_torchs_convolution(module) or any(parameter.is_complex() for parameter in module.parameters()):
        return None
    channels = module.in_channels, module.out_channels
    return gains.kind_of_convolution(channels, module.kernel_size, module.stride, module.groups, module.transposed)


def convolution_layers(model: nn.Module, always: bool) -> Iterator[tuple[str, Layer]]:
    """Not yet attached, and also for modules that have a layer already."""
    for name, module in model.named_modules():
        if kind_of(module) is not None:
            yield name, Convolution(module, always)
        elif any(map(kind_of, module.children())) and _convolves_itself(names_used_by(module)):
            yield name, _Owner(module, always)


def _convolves_itself(names: frozenset[str]) -> bool:
    return "weight" in names and not _NAMES.isdisjoint(names)


def swap_convolutions(model: nn.Module) -> dict[str, str]:
    """Give our kernels, in place, to those kinds of convolution in `model` that gain in either memory format.

    It is the part of `pullback.accelerate(model, always=True)` that concerns convolutions.

    Returns:
        The name of each layer that was swapped, and the kind of layer that it is.
    """
    check_model(model)
    swapped = {}
    for name, layer in convolution_layers(model, always=True):
        if layer_of(layer.module) is None:
            layer.attach()
            if kind := kind_of(layer.module):
                swapped[name] = kind
    return swapped
