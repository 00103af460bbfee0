"""The operators, their fakes and their derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.block_layout.compression import sum_into_dense
from pullback.ops.block_layout.structure import structure_of
from pullback.ops.sparse import reference
from pullback.ops.sparse.call import LEFT, RIGHT, SPARSE, Product, Softmax, empty_like_compressed, empty_product
from pullback.runtime._torch_compat import is_exporting
from pullback.runtime.autograd_nodes import apply
from pullback.runtime.dispatch import Paths
from pullback.runtime.ops import (
    define_operator,
    differentiable,
    narrowed,
    refuse_derivative,
    separate,
    track_through,
    untracked,
    widened,
    with_plans,
)
from pullback.runtime.plan import opaque

_PATHS = Paths(reference, "sparse")


def _digest(layout: Tensor, *_: Any) -> bytes:
    return structure_of(layout).digest


def _softmax(layout: Tensor, *arguments: Any) -> Tensor:
    call = Softmax(*arguments)
    y = empty_like_compressed(call.x)
    if y.numel() > 0:
        _PATHS.of(y).softmax(call, y, opaque(structure_of, layout))
    return y


def _empty_gradients(
    layout: Tensor, y: Tensor, dy: Tensor, biases: Sequence[Tensor], compressed_biases: Sequence[Tensor], scale: float
) -> list[Tensor]:
    return [empty_like_compressed(own) for own in (y, *biases, *compressed_biases)]


def _softmax_backward(
    layout: Tensor, y: Tensor, dy: Tensor, biases: Sequence[Tensor], compressed_biases: Sequence[Tensor], scale: float
) -> list[Tensor]:
    """The biases are those whose gradients are wanted."""
    dx, *dbiases = gradients = _empty_gradients(layout, y, dy, biases, compressed_biases, scale)
    if y.numel() == 0:
        return [gradient.zero_() for gradient in gradients]
    dscores = _PATHS.of(y).softmax_backward(y, dy, dx, scale, bool(dbiases), opaque(structure_of, layout))
    for dbias in dbiases[: len(biases)]:
        opaque(sum_into_dense, dbias, dscores, opaque(structure_of, layout))
    for dbias in dbiases[len(biases) :]:
        dbias.copy_(dscores.sum_to_size(dbias.shape))
    return gradients


_BIASES = "Tensor[] biases, Tensor[] compressed_biases"
_softmax_operator = define_operator(
    "sparse_softmax",
    f"(Tensor layout, Tensor x, {_BIASES}, Tensor[] masks, float scale, bool causal) -> Tensor",
    with_plans(_softmax, _digest),
    lambda layout, x, *_: empty_like_compressed(x),
)
_softmax_backward_operator = define_operator(
    "sparse_softmax_backward",
    f"(Tensor layout, Tensor y, Tensor dy, {_BIASES}, float scale) -> Tensor[]",
    with_plans(_softmax_backward, _digest),
    _empty_gradients,
)
refuse_derivative(_softmax_backward_operator, "pullback.sparse_softmax has no second derivative")


class _Softmax(torch.autograd.Function):
    """`terms` is the dense biases, the compressed ones and the masks. `ends` is where the first two stop."""

    @staticmethod
    def forward(
        ctx: Any, layout: Tensor, ends: tuple[int, int], scale: float, causal: bool, x: Tensor, *terms: Tensor
    ) -> Tensor:
        lists = list(terms[: ends[0]]), list(terms[ends[0] : ends[1]]), list(terms[ends[1] :])
        y: Tensor = untracked(_softmax_operator, layout, x, *lists, scale, causal)
        ctx.scale, ctx.dense_count, ctx.term_count = scale, ends[0], len(terms)
        ctx.wanted = [place for place, term in enumerate(terms) if term.requires_grad]
        ctx.save_for_backward(layout, y, *[terms[place] for place in ctx.wanted])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layout, y, *biases = ctx.saved_tensors
        dense = len([place for place in ctx.wanted if place < ctx.dense_count])
        dx, *dbiases = untracked(_softmax_backward_operator, layout, y, dy, biases[:dense], biases[dense:], ctx.scale)
        gradients = dict(zip(ctx.wanted, dbiases, strict=True))
        return None, None, None, None, dx, *[gradients.get(place) for place in range(ctx.term_count)]


def _tracked(layout: Tensor, *arguments: Any) -> Any:
    call = Softmax(*arguments)
    tensors = separate([call.x, *call.biases, *call.compressed_biases, *call.masks])
    ends = len(call.biases), len(call.biases) + len(call.compressed_biases)
    return apply(_Softmax, layout, ends, call.scale, call.causal, *tensors)


track_through(_softmax_operator, _tracked)


def softmax(call: Softmax, layout: Tensor) -> Tensor:
    biases = [[widened(bias) for bias in own] for own in (call.biases, call.compressed_biases)]
    run = _softmax_operator if is_exporting() else _tracked
    return narrowed(run(layout, widened(call.x), *biases, list(call.masks), call.scale, call.causal), call.x.dtype)


def _empty_product(first: Tensor, second: Tensor, layout: Tensor, made: int, *form: Any) -> Tensor:
    return empty_product(first, second, *form)


def _multiply(first: Tensor, second: Tensor, layout: Tensor, made: int, *form: Any) -> Tensor:
    """`first` and `second` are the two tensors of a `Product` that are not made, in its order."""
    tensors, result = [first, second], empty_product(first, second, *form)
    tensors.insert(made, result)
    call = Product(tensors[SPARSE], tensors[LEFT], tensors[RIGHT], made)
    if call.sparse.numel() == 0 or call.left.numel() == 0:
        result.zero_()
    else:
        _PATHS.of(result).multiply(call, opaque(structure_of, layout))
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, layout, ctx.made, *_ = inputs
    ctx.forms = [_form_of(own, place) for own, place in zip((first, second), _given(ctx.made), strict=True)]
    # Each factor serves only the other's gradient.
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None, layout)


def _given(made: int) -> list[int]:
    return [place for place in (SPARSE, LEFT, RIGHT) if place != made]


def _form_of(tensor: Tensor, place: int) -> tuple[list[int], bool]:
    """A gradient lies in memory as its tensor does, so that undoing the caller's transpose is free."""
    if place == SPARSE:
        return list(tensor.shape[1:]), False
    return list(tensor.shape[1:3]), bool(tensor.stride(-2) < tensor.stride(-1))


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Of any of the three products, they are the other two."""
    *factors, layout = ctx.saved_tensors
    tensors = dict(zip(_given(ctx.made), factors, strict=True)) | {ctx.made: gradient}
    gradients = [
        multiply(*[tensors[other] for other in _given(place)], layout, place, *form) if wanted else None
        for place, form, wanted in zip(_given(ctx.made), ctx.forms, ctx.needs_input_grad, strict=False)
    ]
    return *gradients, None, None, None, None


def _product_tangent(tensors: Sequence[Tensor], tangents: Sequence[Tensor | None], settings: Sequence[Any]) -> Any:
    first, second, layout = tensors
    pairs = [(a, b) for a, b in ((tangents[0], second), (first, tangents[1])) if a is not None and b is not None]
    return sum(multiply(*pair, layout, *settings) for pair in pairs)


multiply = differentiable(
    define_operator(
        "sparse_matmul",
        "(Tensor first, Tensor second, Tensor layout, int made, SymInt[] shape, bool transposed) -> Tensor",
        with_plans(_multiply, lambda first, second, *rest: _digest(*rest)),
        _empty_product,
    ),
    _remember,
    _product_gradients,
    _product_tangent,
)
