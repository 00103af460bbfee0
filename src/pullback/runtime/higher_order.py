"""Derivatives that have no kernel: forward mode, and the second and higher ones. PyTorch's operators compute them.

An operator states its *formula*: pure functions of its tensors, called *pieces*, whose results add up to its own. Each
derivative is again such a sum, of the pieces' derivatives. It is computed a piece at a time, and saves only its inputs,
so at any order memory follows the largest piece.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Piece = Callable[..., tuple[Tensor, ...]]
Formula = Callable[..., Iterable[Piece]]  # given the tensors, which it may read; it yields at least one piece


@dataclass(frozen=True)
class Settings:
    """Arguments that are not tensors, where `torch.func` does not look inside."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class _Recipe:
    formula: Formula
    kernel: Callable[[Sequence[Any]], Sequence[Tensor]] | None = None  # a faster way to the same sum


def evaluate(
    formula: Formula, tensors: Sequence[Any], kernel: Callable[[Sequence[Any]], Sequence[Tensor]] | None = None
) -> tuple[Tensor, ...]:
    """The formula's differentiable results. `kernel(tensors)` computes them too."""
    return tuple(_Sum.apply(_Recipe(formula, kernel), *tensors))


def added(terms: Sequence[Tensor]) -> Tensor:
    """For a function's `jvp`. There torch's own operators drop the tangents of an outer `jvp` in silence."""
    return terms[0] if len(terms) == 1 else evaluate(lambda *_: [lambda *own: (sum(own[1:], own[0]),)], terms)[0]


def pull_back(
    formula: Formula,
    tensors: Sequence[Any],
    places: Sequence[int],
    cotangents: Sequence[Tensor],
    kernel: Callable[[Sequence[Any], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]] | None = None,
    results: Sequence[Tensor] = (),
) -> list[Tensor | None]:
    """A differentiable gradient for each tensor, or None if it is not at one of `places`.

    `kernel(tensors, cotangents, results)` computes them too, from the operator's saved `results`.
    """
    count, end = len(tensors), len(tensors) + len(cotangents)

    def gradients_of(piece: Piece, *own: Any) -> Any:
        return _vjp(piece, own[:count], places)[1](own[count:end])

    def pieces(*given: Any) -> Iterator[Piece]:
        return (functools.partial(gradients_of, piece) for piece in formula(*given[:count]))

    def by_kernel(given: Sequence[Any]) -> Sequence[Tensor]:
        assert kernel is not None
        return kernel(given[:count], given[count:end], given[end:])

    found = evaluate(
        pieces, (*tensors, *cotangents, *map(Tensor.detach, results)), None if kernel is None else by_kernel
    )
    gradients = dict(zip(places, found, strict=True))
    return [gradients.get(place) for place in range(count)]


def push_forward(formula: Formula, tensors: Sequence[Any], tangents: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """The results' differentiable tangents."""
    count = len(tensors)
    places = [place for place, own in enumerate(tangents) if own is not None and own.is_floating_point()]

    def tangents_of(piece: Piece, *own: Any) -> Any:
        """Forward mode does not nest. But a gradient is linear in its cotangents, and its transpose is this."""
        results, gradients = _vjp(piece, own[:count], places)
        return torch.func.vjp(gradients, tuple(map(torch.zeros_like, results)))[1](own[count:])[0]

    def pieces(*given: Any) -> Iterator[Piece]:
        return (functools.partial(tangents_of, piece) for piece in formula(*given[:count]))

    return evaluate(pieces, (*tensors, *[tangents[place] for place in places]))


def _vjp(piece: Piece, tensors: Sequence[Any], places: Sequence[int]) -> Any:
    def of_some(*some: Tensor) -> tuple[Tensor, ...]:
        varied = dict(zip(places, some, strict=True))
        return piece(*[varied.get(place, own) for place, own in enumerate(tensors)])

    return torch.func.vjp(of_some, *[tensors[place] for place in places])


class _Sum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(recipe: _Recipe, *tensors: Any) -> tuple[Tensor, ...]:
        if recipe.kernel is not None:
            return tuple(recipe.kernel(tensors))
        totals: list[Any] = []
        with torch.autocast(tensors[0].device.type, enabled=False):
            for piece in recipe.formula(*tensors):
                parts = piece(*tensors)
                wide = [own.to(torch.promote_types(own.dtype, torch.float32)) for own in parts]
                totals = [total + own for total, own in zip(totals or [0] * len(wide), wide, strict=True)]
        return tuple(total.to(own.dtype) for total, own in zip(totals, parts, strict=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.formula = inputs[0].formula
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        places = [place for place, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        return None, *pull_back(ctx.formula, ctx.saved_tensors, places, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return push_forward(ctx.formula, ctx.saved_tensors, tangents)
