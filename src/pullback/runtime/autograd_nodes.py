"""Autograd functions in plans.

A plan computes the results first, and then gives them a node that has only to save some tensors. That node's backward
is the function's own, with plans that hang off the forward's.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pullback.runtime._torch_compat import bare_apply, is_transformed
from pullback.runtime.plan import is_recording, opaque, run_again
from pullback.runtime.symbols import Symbol
from pullback.runtime.trees import leaves, mapped


class _Context:
    """Stands in for `ctx`."""

    saved_tensors: tuple[Any, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


class _Blank:
    """Where a symbol was."""


class _Backward(NamedTuple):
    backward: Callable[..., Any]
    needs_input_grad: tuple[bool, ...]
    attributes: dict[str, Any]
    saved_count: int

    def run(self, numbers: tuple[Any, ...], tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        ctx, filling = _Context(self.needs_input_grad), iter(numbers)
        ctx.saved_tensors, cotangents = tensors[: self.saved_count], tensors[self.saved_count :]
        for name, value in self.attributes.items():
            setattr(ctx, name, mapped(lambda own: next(filling) if own is _Blank else own, value) if numbers else value)
        gradients = self.backward(ctx, *cotangents)
        return None, *[own for own, is_needed in zip(gradients, self.needs_input_grad, strict=True) if is_needed]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.run, ctx.numbers, saved, results = made
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.compiler.is_compiling() or is_transformed() or torch.is_grad_enabled():
            return ctx.run(ctx.numbers, ctx.saved_tensors + cotangents)
        return run_again(ctx.run, ctx.numbers, ctx.saved_tensors + cotangents)


@functools.cache
def _apply_node(name: str) -> Any:
    """Under the function's name, which profiles show."""
    return bare_apply(type(name, (_Node,), {}))


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, for a function whose `ctx` holds tensors only through `save_for_backward`."""
    if torch.compiler.is_compiling() or not is_recording():
        return function.apply(*arguments)
    needs = tuple(torch.is_grad_enabled() and isinstance(own, Tensor) and own.requires_grad for own in arguments)
    with torch.no_grad():
        results = function.forward(ctx := _Context(needs), *arguments)
    if not any(needs):
        return results
    attributes = {name: own for name, own in vars(ctx).items() if name not in ("needs_input_grad", "saved_tensors")}
    numbers = tuple(own for own in leaves(attributes) if isinstance(own, Symbol))
    attributes = mapped(lambda own: _Blank if isinstance(own, Symbol) else own, attributes)
    backward = _Backward(function.backward, needs, attributes, len(ctx.saved_tensors))
    made = functools.partial(backward.run), numbers, ctx.saved_tensors, results
    return opaque(_apply_node(function.__name__), made, *itertools.compress(arguments, needs))
