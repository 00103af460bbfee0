"""A lookup under `torch.func`, forward mode and `create_graph=True`.

`(gradient * lookup(weights, tables)).sum()` is linear in each of its three *factors*. Its partial derivatives are the
lookup and the two gradients, which all have kernels. Each one's derivatives are the others, so every order follows.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pullback.ops.embedding.call import Batch
from pullback.ops.embedding.ops import backward_operator, dense_operator, forward_operator, weights_operator
from pullback.ops.embedding.tables import OTHER_TENSORS, table_set_of
from pullback.runtime._torch_compat import accumulator_of, is_asked_for
from pullback.runtime.higher_order import added

# A partial derivative has the number of its factor: the lookup is the one by the output's gradient.
OUTPUT, WEIGHTS, TABLES = range(3)

Factors = list[Sequence[Any]]  # the tensors of each


@dataclass(frozen=True)
class Lookup:
    """All of one but the tensors that `torch.func` may wrap."""

    handle: Tensor
    shape: Sequence[int]
    dtype: torch.dtype
    sizes: Sequence[int]
    fused: Sequence[Tensor] = ()  # the tables, if their gradient goes to their optimizer
    wanted: Sequence[bool] = ()  # of the tables, by the partial derivative for them


def look_up_differentiably(lookup: Lookup, batch: Batch, tables: Sequence[Tensor]) -> Tensor:
    _refuse_shards(lookup)
    return _partial(OUTPUT, lookup, batch[:2], [[None], [batch.weights], tables])[0]


def differentiable_gradients(
    lookup: Lookup, batch: Batch, tables: Sequence[Tensor], gradient: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """For the weights and each table, which is the order of `needs`."""
    _refuse_shards(lookup)
    return _gradients(lookup, batch[:2], [[gradient], [batch.weights], tables], [False, *needs])[1:]


def _refuse_shards(lookup: Lookup) -> None:
    if table_set_of(lookup.handle).is_shard:
        raise NotImplementedError("sharded tables have no second derivative, forward mode or torch.func")


def _partial(factor: int, lookup: Lookup, bags: Sequence[Tensor], factors: Factors) -> tuple[Tensor, ...]:
    """It reads only the dtypes and shapes of its own factor."""
    return tuple(_Partial.apply(factor, lookup, *bags, *[tensor for own in factors for tensor in own]))


def _split(tensors: Sequence[Any]) -> Factors:
    return [tensors[:1], tensors[1:2], tensors[2:]]


def _replaced(factor: int, lookup: Lookup, factors: Factors, values: Sequence[Any]) -> tuple[Lookup, Factors]:
    """With tangents or cotangents in a factor's place, where None is zero."""
    if factor == TABLES:  # kernels take tables that are contiguous and apart
        lookup = replace(lookup, fused=())
        values = [
            torch.zeros_like(table) if own is None else own.to(table.dtype).clone(memory_format=torch.contiguous_format)
            for own, table in zip(values, factors[TABLES], strict=True)
        ]
    return lookup, [values if place == factor else own for place, own in enumerate(factors)]


def _without_padding(lookup: Lookup, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    """A lookup without pooling reads the padding row, but the gradient of that row depends on nothing."""
    paddings = table_set_of(lookup.handle).schema.paddings
    return [
        own.masked_fill((torch.arange(len(own), device=own.device) == padding)[:, None], 0)
        for own, padding in zip(tables, paddings, strict=False)
    ] or tables


def _gradients(lookup: Lookup, bags: Sequence[Tensor], factors: Factors, needs: Sequence[bool]) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [
        _partial(factor, lookup, bags, factors)[0] if needs[factor] else None for factor in (OUTPUT, WEIGHTS)
    ]
    wanted = list(needs[TABLES:])
    if any(wanted) and lookup.fused:
        _send_to_optimizer(lookup, bags, factors)
    elif any(wanted):
        found = iter(_partial(TABLES, replace(lookup, wanted=wanted), bags, factors))
        return gradients + [next(found) if want else None for want in wanted]
    return gradients + [None] * len(wanted)


def _send_to_optimizer(lookup: Lookup, bags: Sequence[Tensor], factors: Factors) -> None:
    table_set = table_set_of(lookup.handle)
    optimizer, trained = table_set.optimizer, [own for own in lookup.fused if own.requires_grad]
    if optimizer is None or not (optimizer.in_backward or any(map(is_asked_for, map(accumulator_of, trained)))):
        return
    if optimizer.in_backward:
        raise NotImplementedError(
            "with in_backward=True the backward changes the tables, so it cannot pass through their lookup under "
            "create_graph=True or torch.func. Use an optimizer that updates in step()"
        )
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "the gradient of tables with an optimizer of pullback's has no second derivative. With create_graph=True, "
            "ask torch.autograd.grad for other tensors only"
        )
    if any(map(operator.is_not, lookup.fused, table_set.tables())):
        raise RuntimeError(OTHER_TENSORS)
    backward_operator(lookup.handle, *factors[OUTPUT], True, False, False, *bags, *factors[WEIGHTS], lookup.sizes)


class _Partial(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(factor: int, lookup: Lookup, ids: Tensor, offsets: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        gradient, weights, *tables = tensors
        batch = ids, offsets, weights, lookup.sizes
        if factor == OUTPUT:
            return (forward_operator(lookup.handle, tables, lookup.shape, lookup.dtype, *batch),)
        if factor == WEIGHTS:
            return (weights_operator(lookup.handle, tables, gradient, *batch),)
        sums = dense_operator(lookup.handle, tables, lookup.wanted, gradient, *batch)
        return tuple(own.to(table.dtype) for own, table, want in zip(sums, tables, lookup.wanted, strict=True) if want)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.factor, ctx.lookup, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        ids, offsets, *tensors = ctx.saved_tensors
        if all(own is None for own in cotangents):
            return (None,) * (4 + len(tensors))
        if ctx.factor == TABLES:
            given = iter(cotangents)
            cotangents = tuple(next(given) if want else None for want in ctx.lookup.wanted)
        lookup, factors = _replaced(ctx.factor, ctx.lookup, _split(tensors), cotangents)
        if ctx.factor == TABLES:
            factors[TABLES] = _without_padding(lookup, factors[TABLES])
        needs = [need and min(place, TABLES) != ctx.factor for place, need in enumerate(ctx.needs_input_grad[4:])]
        return None, None, None, None, *_gradients(lookup, (ids, offsets), factors, needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        ids, offsets, *tensors = ctx.saved_tensors
        factors, terms = _split(tensors), []
        for factor, values in enumerate(_split(tangents[4:])):
            if factor != ctx.factor and any(own is not None for own in values):
                lookup, varied = _replaced(factor, ctx.lookup, factors, values)
                terms.append(_partial(ctx.factor, lookup, (ids, offsets), varied))
        if not terms:  # only its own factor has a tangent
            likes = factors[ctx.factor]
            wanted = ctx.lookup.wanted if ctx.factor == TABLES else [True]
            return tuple(torch.zeros_like(like) for like, want in zip(likes, wanted, strict=True) if want)
        return tuple(added(own) for own in zip(*terms, strict=True))
