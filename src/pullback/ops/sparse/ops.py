"""The operators, their fakes and their derivatives."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.ops.block_layout.compression import sum_into_dense
from pullback.ops.block_layout.structure import structure_of
from pullback.ops.sparse import formulas, vmap
from pullback.ops.sparse.call import LEFT, RIGHT, SPARSE, Matmul, Softmax, empty_like_compressed, empty_product
from pullback.ops.sparse.dispatch import DISPATCHER, run
from pullback.runtime._torch_compat import has_derivative_transform, is_exporting
from pullback.runtime.autograd_nodes import apply
from pullback.runtime.dispatch import Route
from pullback.runtime.higher_order import Settings, evaluate
from pullback.runtime.ops import (
    UNCAPTURED,
    define_operator,
    differentiable,
    map_through,
    narrowed,
    needs_gradient,
    refuse_derivative,
    separate,
    track_through,
    untracked,
    widened,
    with_plans,
)
from pullback.runtime.plan import opaque


def _digest(layout: Tensor, *_: Any) -> bytes:
    return structure_of(layout).digest


def _softmax(layout: Tensor, *arguments: Any) -> Tensor:
    call = Softmax(*arguments)
    y = empty_like_compressed(call.x)
    if y.numel() > 0:
        run("softmax", y, call, y, opaque(structure_of, layout))
    return y


def _explain_softmax(layout: Tensor, *arguments: Any) -> Iterator[Route]:
    call = Softmax(*arguments)
    if call.x.numel() > 0:
        yield DISPATCHER.explain("softmax", call.x, call)
        if any(map(needs_gradient, (call.x, *call.biases, *call.compressed_biases))):
            yield DISPATCHER.explain("softmax_backward", call.x, empty_like_compressed(call.x))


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
    dscores = run("softmax_backward", y, y, dy, dx, scale, bool(dbiases), opaque(structure_of, layout))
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
    UNCAPTURED,
    explain=_explain_softmax,
)
_softmax_backward_operator = define_operator(
    "sparse_softmax_backward",
    f"(Tensor layout, Tensor y, Tensor dy, {_BIASES}, float scale) -> Tensor[]",
    with_plans(_softmax_backward, _digest),
    _empty_gradients,
    UNCAPTURED,
)
refuse_derivative(_softmax_backward_operator, "pullback.sparse_softmax has no second derivative under torch.compile")
map_through(_softmax_operator, vmap.softmax_rule)
map_through(_softmax_backward_operator, vmap.softmax_backward_rule)

_Ends = tuple[int, int]


def _in_lists(terms: Sequence[Tensor], ends: _Ends) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """`terms` is the dense biases, the compressed ones and the masks. `ends` is where the first two stop."""
    return list(terms[: ends[0]]), list(terms[ends[0] : ends[1]]), list(terms[ends[1] :])


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Tensor, ends: _Ends, scale: float, causal: bool, x: Tensor, *terms: Tensor) -> Tensor:
        y: Tensor = untracked(_softmax_operator, layout, x, *_in_lists(terms, ends), scale, causal)
        ctx.scale, ctx.dense_count, ctx.term_count = scale, ends[0], len(terms)
        ctx.wanted = [place for place, term in enumerate(terms) if term.requires_grad]
        ctx.save_for_backward(layout, y, *[terms[place] for place in ctx.wanted])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layout, y, *biases = ctx.saved_tensors
        dense = len([place for place in ctx.wanted if place < ctx.dense_count])
        dx, *dbiases = _softmax_gradients(ctx.scale, dense, y, layout, dy, *biases)
        gradients = dict(zip(ctx.wanted, dbiases, strict=True))
        return None, None, None, None, dx, *[gradients.get(place) for place in range(ctx.term_count)]


class _TransformableSoftmax(torch.autograd.Function):
    """For `torch.func` and forward mode, which compilers and launch plans do not take."""

    generate_vmap_rule = True

    @staticmethod
    def forward(layout: Tensor, settings: Settings, x: Tensor, *terms: Tensor) -> Any:
        ends, scale, causal = settings.values
        return _softmax_operator(layout, x, *_in_lists(terms, ends), scale, causal)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        layout, settings, _, *terms = inputs
        ctx.ends, ctx.scale, _ = settings.values
        ctx.save_for_backward(layout, output, *terms)
        ctx.save_for_forward(layout, output, *terms)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        layout, y, *terms = ctx.saved_tensors
        wanted = [place for place, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed]
        dense = len([place for place in wanted if place < ctx.ends[0]])
        dx, *dbiases = _softmax_gradients(ctx.scale, dense, y, layout, dy, *[terms[place] for place in wanted])
        gradients = dict(zip(wanted, dbiases, strict=True))
        return None, None, dx, *[gradients.get(place) for place in range(len(terms))]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        layout, y, *_ = ctx.saved_tensors
        formula = functools.partial(formulas.tangent, ctx.scale, ctx.ends[0])
        return evaluate(formula, (y, layout, *tangents[2 : 3 + ctx.ends[1]]))[0]


def _softmax_gradients(scale: float, dense: int, *tensors: Tensor) -> Any:
    """Its arguments are those of `formulas.gradients`."""

    def kernel(given: Sequence[Tensor]) -> Any:
        y, layout, dy, *biases = given
        return untracked(_softmax_backward_operator, layout, y, dy, biases[:dense], biases[dense:], scale)

    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or has_derivative_transform()):
        return evaluate(functools.partial(formulas.gradients, scale, dense), tensors, kernel)
    return kernel(tensors)


def _tracked(layout: Tensor, *arguments: Any) -> Any:
    call = Softmax(*arguments)
    tensors = separate([call.x, *call.biases, *call.compressed_biases, *call.masks])
    settings = (len(call.biases), len(call.biases) + len(call.compressed_biases)), call.scale, call.causal
    if not torch.compiler.is_compiling() and has_derivative_transform():
        return _TransformableSoftmax.apply(layout, Settings(settings), *tensors)
    return apply(_Softmax, layout, *settings, *tensors)


track_through(_softmax_operator, _tracked)


def softmax(call: Softmax, layout: Tensor) -> Tensor:
    biases = [[widened(bias) for bias in own] for own in (call.biases, call.compressed_biases)]
    function = _softmax_operator if is_exporting() else _tracked
    y = function(layout, widened(call.x), *biases, list(call.masks), call.scale, call.causal)
    return narrowed(y, call.x.dtype)


def _fake_matmul(first: Tensor, second: Tensor, layout: Tensor, result_index: int, *result_format: Any) -> Tensor:
    return empty_product(first, second, *result_format)


def _matmul_of(first: Tensor, second: Tensor, result_index: int, *result_format: Any) -> Matmul:
    """`first` and `second` are its two operands, in the order of its fields."""
    tensors = [first, second]
    tensors.insert(result_index, empty_product(first, second, *result_format))
    return Matmul(tensors[SPARSE], tensors[LEFT], tensors[RIGHT], result_index)


def _matmul(first: Tensor, second: Tensor, layout: Tensor, *rest: Any) -> Tensor:
    call = _matmul_of(first, second, *rest)
    if call.is_empty:
        call.result.zero_()
    else:
        run("matmul", call.result, call, opaque(structure_of, layout))
    return call.result


_ROLES = {
    SPARSE: "sparse operand",
    LEFT: "operand along the layout's rows",
    RIGHT: "operand along the layout's columns",
}


def _explain_matmul(first: Tensor, second: Tensor, layout: Tensor, *rest: Any) -> Iterator[Route]:
    if not (call := _matmul_of(first, second, *rest)).is_empty:
        yield DISPATCHER.explain("matmul", first, call)
        for operand, index in zip((first, second), _operand_indices(call.result_index), strict=True):
            if needs_gradient(operand):
                route = DISPATCHER.explain("matmul", first, call._replace(result_index=index))
                yield route._replace(operation=f"{route.operation}_backward", role=f"for the {_ROLES[index]}")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, layout, ctx.result_index, *_ = inputs
    ctx.formats = list(map(_format_of, (first, second), _operand_indices(ctx.result_index)))
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None, layout)


def _operand_indices(result_index: int) -> list[int]:
    return [index for index in (SPARSE, LEFT, RIGHT) if index != result_index]


def _format_of(tensor: Tensor, index: int) -> tuple[list[int], bool]:
    """A gradient is row- or column-major as its tensor is, so that undoing the caller's transpose is free."""
    if index == SPARSE:
        return list(tensor.shape[1:]), False
    return list(tensor.shape[1:3]), bool(tensor.stride(-2) < tensor.stride(-1))


def _matmul_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of any of the three GEMMs are the other two."""
    *operands, layout = ctx.saved_tensors
    indices = _operand_indices(ctx.result_index)
    tensors = dict(zip(indices, operands, strict=True)) | {ctx.result_index: gradient}
    gradients = [
        matmul(*[tensors[other] for other in _operand_indices(index)], layout, index, *own_format) if wanted else None
        for index, own_format, wanted in zip(indices, ctx.formats, ctx.needs_input_grad, strict=False)
    ]
    return *gradients, None, None, None, None


def _matmul_tangent(tensors: Sequence[Tensor], tangents: Sequence[Tensor | None], settings: Sequence[Any]) -> Any:
    first, second, layout = tensors
    pairs = [(a, b) for a, b in ((tangents[0], second), (first, tangents[1])) if a is not None and b is not None]
    return [matmul(*pair, layout, *settings) for pair in pairs]


_matmul_operator = define_operator(
    "sparse_matmul",
    # Exported programs store the names of the arguments.
    "(Tensor first, Tensor second, Tensor layout, int made, SymInt[] shape, bool transposed) -> Tensor",
    with_plans(_matmul, lambda first, second, *rest: _digest(*rest)),
    _fake_matmul,
    UNCAPTURED,
    explain=_explain_matmul,
)
map_through(_matmul_operator, vmap.matmul_rule)
matmul = differentiable(_matmul_operator, _remember, _matmul_gradients, _matmul_tangent)
