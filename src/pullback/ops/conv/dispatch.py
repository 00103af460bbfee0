"""Which backend runs a pass of a convolution. Fold and unfold are copies, which `coords` dispatches."""

from torch import Tensor

from pullback.ops.conv import reference
from pullback.ops.conv.call import DGRAD, FPROP, PASSES, Convolution
from pullback.runtime._torch_compat import is_view
from pullback.runtime.device import has_triton
from pullback.runtime.dispatch import PYTORCH, Dispatcher, Route
from pullback.runtime.plan import opaque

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


def takes_whole_layer(call: Convolution) -> bool:
    """Whether the kernels round a wider weight and bias themselves, and give the bias's gradient with the weight's."""
    if not call.is_depthwise or call.is_empty:
        return False
    return DISPATCHER.explain(PASSES[FPROP], call.output, call).backend != PYTORCH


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
