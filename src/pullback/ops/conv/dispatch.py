"""Which backend runs a pass of a convolution. Fold and unfold are copies, which `coords` dispatches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.ops.conv import reference
from pullback.ops.conv.call import DGRAD, PASSES, Convolution
from pullback.runtime._torch_compat import is_view
from pullback.runtime.device import has_triton
from pullback.runtime.dispatch import PYTORCH, Dispatcher, Route
from pullback.runtime.plan import fixed, is_recording, opaque

DISPATCHER = Dispatcher("conv", {"triton": "pullback.ops.conv.triton.backend"}, reference)


def run(kind: int, call: Convolution) -> Tensor:
    result = call.result(kind)
    # The dispatcher raises without Triton, or on another accelerator. A pass that is torch's anyway works there.
    if kind == DGRAD or call.is_depthwise or ((result.is_cuda or result.is_cpu) and has_triton()):
        choice = DISPATCHER.choose(PASSES[kind], result, call)
        if choice.backend != PYTORCH:
            choice.run(call, choice.config)
            return result
    return opaque(_in_pytorch, kind, call)


def run_backward(dgrad: Convolution | None, wgrad: Convolution) -> None:
    """Of a layer that the kernels take whole: in one pass over the output's gradient, where they can."""
    choice = DISPATCHER.choose("wgrad", wgrad.output, wgrad._replace(with_dgrad=dgrad is not None))
    if dgrad is not None and getattr(choice.config, "fuses_dgrad", False):
        choice.run(wgrad, choice.config, dgrad)
        return
    if dgrad is not None:
        run(DGRAD, dgrad)
    choice.run(wgrad, choice.config)


def takes_whole_layer(input: Tensor, output_shape: Sequence[int], groups: int) -> bool:
    """Whether the kernels round a wider weight and bias themselves, and give the bias's gradient with the weight's.

    They do for depthwise layers in launch plans. The operators keep to one dtype and one result.
    """
    if torch.compiler.is_compiling() or not is_recording():
        return False
    input, output_shape, groups = fixed((input, output_shape, groups))
    is_depthwise = groups == input.shape[1] == output_shape[1]
    return is_depthwise and 0 not in (*input.shape, *output_shape) and DISPATCHER.has_kernels_for(input)


def explain(kind: int, call: Convolution) -> Route:
    return DISPATCHER.explain(PASSES[kind], call.result(kind), call)


def _in_pytorch(kind: int, call: Convolution) -> Tensor:
    """torch allocates its own result, which is kept if it has the dtype and strides of the operator's fake."""
    found: Tensor = getattr(reference, PASSES[kind])(call)
    result = call.result(kind)
    if (found.dtype, found.stride()) == (result.dtype, result.stride()):
        # torch's 1-D results are views, which autograd would not let an activation change in place.
        return found.detach() if is_view(found) else found
    return result.copy_(found)
