"""Gather and scatter-add through a view: two operators, each the other's gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.coords._index import Index, Trace
from pullback.coords._move import Move, as_it_is, move, move_in_pytorch, sum_dtype
from pullback.coords._view import View, follow
from pullback.runtime.checks import FLOAT_DTYPES, check_tensor
from pullback.runtime.ops import define_operator, differentiable, with_plans
from pullback.runtime.plan import empty, fixed, opaque, planned

_EXACT_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def through(shape: Sequence[int], chain: Sequence[int]) -> Move:
    """From a view's base into a tensor of the view's `shape`."""

    def base_index(trace: Trace, *uppers: Index) -> list[Index]:
        return follow(chain, trace, uppers)

    split = max(len(shape) - 1, 0)
    while split > 0 and math.prod(shape[split:]) < 32:  # enough columns for a warp
        split -= 1
    return Move(shape[:split], shape[split:], base_index, as_it_is)


def scattering(shape: Sequence[int], chain: Sequence[int], adds: bool) -> Move:
    forwards = through(shape, chain)
    return forwards._replace(source=forwards.target, target=forwards.source, adds=adds)


def _empty(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    return empty(source, shape)


def gather_by_chain(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    source, shape, chain = fixed((source, shape, chain))  # index maps take no symbols
    if source.numel() == 0 or 0 in shape:
        return source.new_zeros(shape)
    result = _empty(source, shape, chain)
    move(source, result, through(shape, chain))
    return result


def _scatter_add(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    source, shape, chain = fixed((source, shape, chain))
    sums = source.new_zeros(shape, dtype=sum_dtype(source.dtype))
    if source.numel() and sums.numel():
        if torch.are_deterministic_algorithms_enabled():  # the kernel adds atomically; torch sorts
            opaque(move_in_pytorch, source, sums, scattering(source.shape, chain, adds=True))
        else:
            move(source, sums, scattering(source.shape, chain, adds=True))
    return sums.to(source.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.chain = inputs[0].shape, inputs[2]


_SCHEMA = "(Tensor source, SymInt[] shape, SymInt[] chain) -> Tensor"
_run_gather = differentiable(
    define_operator("gather", _SCHEMA, with_plans(gather_by_chain), _empty),
    _remember,
    lambda ctx, gradient: (_run_scatter_add(gradient, ctx.shape, ctx.chain), None, None),
)
_run_scatter_add: Callable[..., Tensor] = differentiable(
    define_operator("scatter_add", _SCHEMA, with_plans(_scatter_add), _empty),
    _remember,
    lambda ctx, gradient: (_run_gather(gradient, ctx.shape, ctx.chain), None, None),
)


def on_real_numbers(name: str, operator: Any, source: Tensor, *arguments: object) -> Tensor:
    """Apply an operator that only moves and adds elements, to any dtype that torch can add."""
    if source.is_complex():
        return torch.complex(*(operator(part, *arguments) for part in (source.real, source.imag)))
    if source.dtype not in FLOAT_DTYPES + _EXACT_DTYPES:
        raise TypeError(
            f"{name} must be bool, uint8, a signed integer, complex, or a float of 16 bits or more, "
            f"but is {source.dtype}"
        )
    result: Tensor = (
        operator(source.int(), *arguments).bool() if source.dtype == torch.bool else operator(source, *arguments)
    )
    return result


def _check(name: str, tensor: Tensor, view: View, which: str) -> None:
    check_tensor(name, tensor)
    if not isinstance(view, View):
        raise TypeError(f"view must be a pullback.coords.View, but got {type(view).__name__}")
    if tuple(tensor.shape) != getattr(view, which):
        raise ValueError(f"{name} must have the view's {which}, {getattr(view, which)}, but has {tuple(tensor.shape)}")


@planned
def gather(tensor: Tensor, view: View) -> Tensor:
    """Read `tensor` through `view`, into a new tensor of `view.shape`. Elements that are not valid are zero."""
    _check("tensor", tensor, view, "base_shape")
    return on_real_numbers("tensor", _run_gather, tensor, view.shape, view._chain)


@planned
def scatter_add(values: Tensor, view: View) -> Tensor:
    """Add `values` through `view`, into zeros of `view.base_shape`. Elements that are not valid are dropped."""
    _check("values", values, view, "shape")
    return on_real_numbers("values", _run_scatter_add, values, view.base_shape, view._chain)
