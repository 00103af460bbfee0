"""The operators, their fakes and their gradients.

A convolution is linear in each of its tensors, so the gradients of any one pass are the other two. Fold and unfold are
each other's. Derivatives of every order follow.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from pullback.coords._dispatch import explain_copies
from pullback.ops.conv import dispatch, im2col, vmap
from pullback.ops.conv.call import DGRAD, FPROP, WGRAD, Convolution
from pullback.ops.conv.checks import check_sizes
from pullback.ops.conv.geometry import as_axes
from pullback.ops.conv.memory_format import empty_in_format, is_channels_last
from pullback.runtime.dispatch import Route
from pullback.runtime.flops import count_flops
from pullback.runtime.ops import by_batch, define_operator, differentiable, map_through, needs_gradient, with_plans
from pullback.runtime.plan import empty, fixed

# Exported programs store the names of operators and of their arguments, so these must not change.
_OPERATORS = ("conv_backward_data", "conv_backward_weight", "conv_forward")  # in the order of `PASSES`
# A pass takes its two tensors in the order input, weight, output; and the shape and memory format of the third.
_REST = "Tensor? bias, SymInt[] shape, bool channels_last, int[] stride, int[] dilation, SymInt[] left, int groups"
# The fields of `Axis`.
_WINDOWS = "SymInt[] pixels, SymInt[] positions, int[] taps, int[] stride, int[] dilation, SymInt[] left"


def run_pass(kind: int, first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    return _DIFFERENTIABLE[kind](first, second, *rest)


def empty_result(
    first: Tensor, second: Tensor, bias: Tensor | None, shape: Sequence[int], channels_last: bool, *_: Any
) -> Tensor:
    return empty_in_format(first, shape, channels_last)


def _call_of(kind: int, first: Tensor, second: Tensor, *rest: Any) -> Convolution:
    tensors = [first, second]
    tensors.insert(kind, empty_result(first, second, *rest))
    bias, _, _, *settings = rest
    return _convolution(tensors[0], tensors[1], tensors[2], bias, *settings)


def _convolution(input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None, *settings: Any) -> Convolution:
    stride, dilation, left, groups = settings
    axes = as_axes(input.shape[2:], output.shape[2:], weight.shape[2:], stride, dilation, left)
    return Convolution(input, weight, output, bias, axes, groups)


def _compute(kind: int, *arguments: Any) -> Tensor:
    call = _call_of(kind, *fixed(arguments))  # index maps take no symbols
    check_sizes(call.input.shape[2:], call.output.shape[2:])
    if call.is_empty:
        result, bias = call.result(kind), call.bias
        return result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * len(call.axes)))
    return dispatch.run(kind, call)


def _explain_pass(kind: int, *arguments: Any) -> Iterator[Route]:
    """A gradient has its tensor's shape and memory format, so one call stands for all three passes."""
    if not (call := _call_of(kind, *arguments)).is_empty:
        gradients = [other for other in range(3) if other != kind and needs_gradient(call.result(other))]
        yield dispatch.explain(kind, call)._replace(role="forward")
        call = call._replace(with_dgrad=set(gradients) == {DGRAD, WGRAD})
        routes = {  # a transposed layer's input gradient is an fprop
            own: dispatch.explain(own, call)._replace(role="weight gradient" if own == WGRAD else "input gradient")
            for own in gradients
        }
        if call.with_dgrad and getattr(fused := routes[WGRAD].config, "fuses_dgrad", False):
            routes[DGRAD] = routes[DGRAD]._replace(role="input gradient, in wgrad's launch", kernels=(), config=fused)
        yield from routes.values()


def _remember_pass(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, bias, _, _, *ctx.settings = inputs
    ctx.formats = [(tensor.shape, is_channels_last(tensor)) for tensor in (first, second)]
    ctx.dtypes = second.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)


def _pass_gradients(kind: int, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    tensors = list(ctx.saved_tensors[:2])
    tensors.insert(kind, gradient)
    has_wgrad = kind == FPROP and ctx.needs_input_grad[1]
    if has_wgrad and dispatch.takes_whole_layer(tensors[0], gradient.shape, ctx.settings[-1]):
        return *_layer_gradients(ctx, *tensors), *[None] * 6
    tensors = [own if own is None or own.dtype == gradient.dtype else own.to(gradient.dtype) for own in tensors]
    gradients: list[Tensor | None] = []
    for place, other in enumerate(role for role in range(3) if role != kind):
        given = [tensor for role, tensor in enumerate(tensors) if role != other]
        gradients.append(
            run_pass(other, *given, None, *ctx.formats[place], *ctx.settings) if ctx.needs_input_grad[place] else None
        )
    dbias = gradient.sum((0, *range(2, gradient.ndim))) if ctx.needs_input_grad[2] else None
    return *gradients, dbias, *[None] * 6


def _layer_gradients(ctx: Any, input: Tensor, weight: Tensor, doutput: Tensor) -> tuple[Tensor | None, ...]:
    """Of the input, the weight and the bias, where the kernels take the layer whole."""
    input, weight, doutput, formats, settings = fixed((input, weight, doutput, ctx.formats, ctx.settings))
    dweight = empty(doutput, formats[1][0], ctx.dtypes[0])
    dinput = empty_result(doutput, weight, None, *formats[0]) if ctx.needs_input_grad[0] else None
    dbias = empty(doutput, doutput.shape[1:2], ctx.dtypes[1]) if ctx.needs_input_grad[2] else None
    dgrad = None if dinput is None else _convolution(dinput, weight, doutput, None, *settings)
    dispatch.run_backward(dgrad, _convolution(input, dweight, doutput, dbias, *settings))
    return dinput, dweight, dbias


def _pass_tangent(kind: int, tensors: Sequence[Any], tangents: Sequence[Any], settings: Sequence[Any]) -> Any:
    along_first = run_pass(kind, tangents[0], tensors[1], tangents[2], *settings)
    return along_first, run_pass(kind, tensors[0], tangents[1], None, *settings)


def _flops(kind: int, first: Tensor, second: Tensor, bias: Tensor | None, shape: Sequence[int], *_: Any) -> int:
    shapes: list[Sequence[int]] = [first.shape, second.shape]
    shapes.insert(kind, shape)
    return 2 * math.prod(shapes[FPROP]) * math.prod(shapes[WGRAD][1:])


def _define_pass(kind: int, name: str) -> Callable[..., Tensor]:
    schema = f"(Tensor first, Tensor second, {_REST}) -> Tensor"
    compute, explain = with_plans(functools.partial(_compute, kind)), functools.partial(_explain_pass, kind)
    operator = define_operator(name, schema, compute, empty_result, explain=explain)
    map_through(operator, functools.partial(vmap.pass_rule, kind))
    count_flops(operator, functools.partial(_flops, kind))
    rules = (functools.partial(rule, kind) for rule in (_pass_gradients, _pass_tangent))
    return differentiable(operator, _remember_pass, *rules)


_DIFFERENTIABLE = [_define_pass(kind, name) for kind, name in enumerate(_OPERATORS)]


def empty_columns(
    input: Tensor, input_size: Sequence[int], output_size: Sequence[int], kernel_size: Sequence[int], *_: Any
) -> Tensor:
    return input.new_empty((input.shape[0], input.shape[1] * math.prod(kernel_size), math.prod(output_size)))


def empty_folded(
    columns: Tensor, input_size: Sequence[int], output_size: Sequence[int], kernel_size: Sequence[int], *_: Any
) -> Tensor:
    return columns.new_empty((columns.shape[0], columns.shape[1] // math.prod(kernel_size), *input_size))


def _unfold(input: Tensor, *windows: Any) -> Tensor:
    input, windows = fixed((input, windows))
    check_sizes(*windows[:2])
    return im2col.unfold(input, as_axes(*windows))


def _fold(columns: Tensor, *windows: Any) -> Tensor:
    columns, windows = fixed((columns, windows))
    check_sizes(*windows[:2])
    if columns.shape[2] != math.prod(windows[1]):
        raise ValueError(
            f"input must have a column for each of {list(windows[1])} windows, but is {list(columns.shape)}"
        )
    folded = empty_folded(columns, *windows)
    im2col.fold(columns, folded, as_axes(*windows))
    return folded


def _remember_windows(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.windows = inputs[1:]


def _define_im2col(
    name: str, gradient: str, argument: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Any:
    def explain(given: Tensor, *windows: Any) -> list[Route]:
        return explain_copies(
            given, fake(given, *windows).numel(), (f"conv {name}", False), (f"conv {gradient}", False)
        )

    schema = f"(Tensor {argument}, {_WINDOWS}) -> Tensor"
    operator = define_operator(name, schema, with_plans(compute), fake, explain=explain)
    map_through(operator, by_batch)
    return operator


run_unfold = differentiable(
    _define_im2col("unfold", "fold", "image", _unfold, empty_columns),
    _remember_windows,
    lambda ctx, gradient: (run_fold(gradient, *ctx.windows), *[None] * 6),
)
run_fold: Callable[..., Tensor] = differentiable(
    _define_im2col("fold", "unfold", "columns", _fold, empty_folded),
    _remember_windows,
    lambda ctx, gradient: (run_unfold(gradient, *ctx.windows), *[None] * 6),
)
