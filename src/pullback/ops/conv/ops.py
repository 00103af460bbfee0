"""The operators, their fakes and their gradients.

A convolution is linear in each of its tensors, so the gradients of any one pass are the other two. Fold and unfold are
each other's. Derivatives of every order follow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pullback.ops.conv import columns, reference
from pullback.ops.conv.call import IMAGE, Convolution
from pullback.ops.conv.geometry import as_axes
from pullback.ops.conv.layout import empty_image, is_channels_last
from pullback.runtime.dispatch import Paths
from pullback.runtime.ops import define_operator, differentiable, with_plans
from pullback.runtime.plan import fixed, opaque

_PATHS = Paths(reference, "conv")
_NAMES = ("backward_data", "backward_weight", "forward")  # by what they make
# Each pass takes its two tensors in the order image, weight, responses; and the shape and layout of the third.
_REST = "Tensor? bias, SymInt[] shape, bool channels_last, int[] stride, int[] dilation, SymInt[] left, int groups"
_WINDOWS = "SymInt[] pixels, SymInt[] positions, int[] taps, int[] stride, int[] dilation, SymInt[] left"


def run_pass(made: int, first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    return _PASSES[made](first, second, *rest)


def empty_result(
    first: Tensor, second: Tensor, bias: Tensor | None, shape: Sequence[int], last: bool, *_: Any
) -> Tensor:
    return empty_image(first, shape, last)


def _compute(made: int, first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    first, second, rest = fixed((first, second, rest))  # index maps take no symbols
    result, tensors = empty_result(first, second, *rest), [first, second]
    tensors.insert(made, result)
    (image, weight, responses), (bias, _, _, stride, dilation, left, groups) = tensors, rest
    axes = as_axes(image.shape[2:], responses.shape[2:], weight.shape[2:], stride, dilation, left)
    call = Convolution(image, weight, responses, bias, axes, groups)
    if call.is_empty:
        return result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * len(axes)))
    path = _PATHS.of(result) if made == IMAGE or call.is_depthwise else reference
    if path is reference:
        return opaque(_in_pytorch, made, call)
    getattr(path, _NAMES[made])(call)
    return result


def _in_pytorch(made: int, call: Convolution) -> Tensor:
    found: Tensor = getattr(reference, _NAMES[made])(call)
    result = (call.image, call.weight, call.responses)[made]
    if (found.dtype, found.stride()) == (result.dtype, result.stride()):
        # torch's 1-D results are views, which autograd would not let an activation change in place.
        return found.detach() if found._is_view() else found
    return result.copy_(found)


def _remember_pass(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, _, _, _, *ctx.settings = inputs
    ctx.forms = [(tensor.shape, is_channels_last(tensor)) for tensor in (first, second)]
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)


def _pass_gradients(made: int, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    tensors = list(ctx.saved_tensors[:2])
    tensors.insert(made, gradient)
    gradients: list[Tensor | None] = []
    for place, other in enumerate(role for role in range(3) if role != made):
        given = [tensor for role, tensor in enumerate(tensors) if role != other]
        gradients.append(
            run_pass(other, *given, None, *ctx.forms[place], *ctx.settings) if ctx.needs_input_grad[place] else None
        )
    dbias = gradient.sum((0, *range(2, gradient.ndim))) if ctx.needs_input_grad[2] else None
    return *gradients, dbias, *[None] * 6


def _pass_tangent(made: int, tensors: Sequence[Any], tangents: Sequence[Any], settings: Sequence[Any]) -> Tensor:
    along_first = run_pass(made, tangents[0], tensors[1], tangents[2], *settings)
    return along_first + run_pass(made, tensors[0], tangents[1], None, *settings)


def empty_columns(
    image: Tensor, pixels: Sequence[int], positions: Sequence[int], taps: Sequence[int], *_: Any
) -> Tensor:
    return image.new_empty((image.shape[0], image.shape[1] * math.prod(taps), math.prod(positions)))


def empty_folded(
    given: Tensor, pixels: Sequence[int], positions: Sequence[int], taps: Sequence[int], *_: Any
) -> Tensor:
    return given.new_empty((given.shape[0], given.shape[1] // math.prod(taps), *pixels))


def _fold(given: Tensor, *windows: Any) -> Tensor:
    given, windows = fixed((given, windows))
    image = empty_folded(given, *windows)
    columns.fold(given, image, as_axes(*windows))
    return image


def _remember_windows(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.windows = inputs[1:]


def _unfold(image: Tensor, *windows: Any) -> Tensor:
    image, windows = fixed((image, windows))
    return columns.unfold(image, as_axes(*windows))


def _define_pass(made: int, name: str) -> Callable[..., Tensor]:
    schema = f"(Tensor first, Tensor second, {_REST}) -> Tensor"
    operator = define_operator(name, schema, with_plans(functools.partial(_compute, made)), empty_result)
    rules = (functools.partial(rule, made) for rule in (_pass_gradients, _pass_tangent))
    return differentiable(operator, _remember_pass, *rules)


_PASSES = [_define_pass(made, f"conv_{name}") for made, name in enumerate(_NAMES)]
run_unfold = differentiable(
    define_operator("unfold", f"(Tensor image, {_WINDOWS}) -> Tensor", with_plans(_unfold), empty_columns),
    _remember_windows,
    lambda ctx, gradient: (run_fold(gradient, *ctx.windows), *[None] * 6),
)
run_fold: Callable[..., Tensor] = differentiable(
    define_operator("fold", f"(Tensor columns, {_WINDOWS}) -> Tensor", with_plans(_fold), empty_folded),
    _remember_windows,
    lambda ctx, gradient: (run_unfold(gradient, *ctx.windows), *[None] * 6),
)
