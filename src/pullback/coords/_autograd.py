"""Gather and scatter-add through a view: two operators, each the other's gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.coords._copy import accumulator_dtype, gathering, scattering
from pullback.coords._dispatch import explain_copies, run_copy
from pullback.coords._view import View, with_leading_axis
from pullback.runtime.checks import FLOAT_DTYPES, check_tensor
from pullback.runtime.dispatch import Route
from pullback.runtime.ops import define_operator, differentiable, map_through, with_plans
from pullback.runtime.plan import empty, fixed, planned

_EXACT_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_GATHER, _SCATTER_ADD = ("coords gather", False), ("coords scatter_add", True)  # for `explain_copies`


def _empty(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    return empty(source, shape)


def gather_by_chain(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    source, shape, chain = fixed((source, shape, chain))  # index maps take no symbols
    if source.numel() == 0 or 0 in shape:
        return source.new_zeros(shape)
    result = _empty(source, shape, chain)
    run_copy(source, result, gathering(shape, chain))
    return result


def _scatter_add(source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Tensor:
    source, shape, chain = fixed((source, shape, chain))
    sums = source.new_zeros(shape, dtype=accumulator_dtype(source.dtype))
    if source.numel() and sums.numel():
        run_copy(source, sums, scattering(source.shape, chain, accumulates=True))
    return sums.to(source.dtype)


def _explain(passes: Any, source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> list[Route]:
    return explain_copies(source, math.prod(shape), *passes)


def _mapped(operator: Any, size: int, axes: Any, source: Tensor, shape: Sequence[int], chain: Sequence[int]) -> Any:
    return operator(source.movedim(axes[0], 0), [size, *shape], with_leading_axis(chain))


def _define(name: str, compute: Callable[..., Tensor], *passes: tuple[str, bool]) -> Any:
    schema = "(Tensor source, SymInt[] shape, SymInt[] chain) -> Tensor"
    operator = define_operator(name, schema, with_plans(compute), _empty, explain=functools.partial(_explain, passes))
    map_through(operator, _mapped)
    return operator


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.chain = inputs[0].shape, inputs[2]


_run_gather = differentiable(
    _define("gather", gather_by_chain, _GATHER, _SCATTER_ADD),
    _remember,
    lambda ctx, gradient: (_run_scatter_add(gradient, ctx.shape, ctx.chain), None, None),
)
_run_scatter_add: Callable[..., Tensor] = differentiable(
    _define("scatter_add", _scatter_add, _SCATTER_ADD, _GATHER),
    _remember,
    lambda ctx, gradient: (_run_gather(gradient, ctx.shape, ctx.chain), None, None),
)


def on_any_dtype(name: str, operator: Any, source: Tensor, *arguments: object) -> Tensor:
    """Apply an operator that only copies and adds elements. Complex tensors go as two real ones, and bools as ints."""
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
    return on_any_dtype("tensor", _run_gather, tensor, view.shape, view._chain)


@planned
def scatter_add(values: Tensor, view: View) -> Tensor:
    """Add `values` through `view`, into zeros of `view.base_shape`. Elements that are not valid are dropped."""
    _check("values", values, view, "shape")
    return on_any_dtype("values", _run_scatter_add, values, view.base_shape, view._chain)
