"""The `sm90` backend, as `dispatch.py` sees it. It imports Gluon only to launch.

A call comes here if the kernel has its features, and is expected to beat the `triton` backend.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pullback.ops.attention.call import (
    LSE_PARTS,
    Call,
    Cotangents,
    Gradients,
    Outputs,
    is_pair_term,
    residual_words,
    varies,
)
from pullback.ops.attention.common import late_checks
from pullback.ops.attention.common.bias_gradients import sort_bias_gradients
from pullback.ops.attention.common.params import KERNELS_OF, Kernel, Setup, long_length, set_up
from pullback.ops.attention.common.softmax import Saved
from pullback.ops.attention.sm90.heuristics import (
    ROWS,
    are_apart,
    best_config,
    can_copy,
    fill,
    gains_for,
    has_long_lists,
    kernel_name,
    kind_of,
    mean_lengths,
    three_axes,
    tuned_for,
    width_of,
)
from pullback.ops.attention.sm90.tuned import Config
from pullback.runtime.device import current_gpu

# The fields of a `Call` that this kernel honours.
SUPPORTED = {
    *("scale", "biases", "key_masks", "top_left", "left", "right", "cu_seqlens_q", "cu_seqlens_k", "varlen_shape"),
    *("seed", "dropout", "deterministic", "has_backward", "selection", "block_size"),
}
LEAST_GAIN = 1.03
SHORTEST, WIDEST_PADDED = 128, 192  # that it leaves to the other backend
MOST_UNEVEN = 4
FEWEST_CHOSEN = 512  # keys


def unsupported(operation: str, call: Call, outputs: Outputs, *rest: Any) -> str | None:
    if not current_gpu().is_hopper:
        return "it needs a Hopper GPU"
    if reason := call.refusal(SUPPORTED) or _unsupported_heads(call):
        return reason
    if call.q.shape[-1] > 128 and (call.seed is not None or any(map(is_pair_term, call.biases))):
        return "heads above 128 leave it no room for dropout, or for a bias over queries and keys"
    if call.is_varlen and (call.biases or call.key_masks or call.seed is not None):
        return "it takes varlen batches only with no bias, mask or dropout"
    setup = _set_up(call)
    if reason := _unsupported_selection(operation, call) or _unsupported_biases(setup) or _unsupported_shape(setup):
        return reason
    tensors = {"q": call.q, "k": call.k, "v": call.v}
    if operation == "forward":
        return _unsupported_strides(tensors | {"the output": outputs.out})
    cotangents, gradients = rest
    tensors |= {"the output's gradient": cotangents.out, "dq": gradients.q, "dk": gradients.k, "dv": gradients.v}
    return _unsupported_strides(tensors) or _unsupported_bias_gradients(gradients, setup)


def unprofitable(operation: str, call: Call, *tensors: Any) -> str | None:
    """The measured gains hold unless mainloops are short, or the other backend would pad a head much less."""
    size = call.q.shape[-1]
    if not tuned_for(call):
        return f"it has no tuned config for heads of {size} with {kind_of(call)}"
    if min(mean_lengths(call)) <= SHORTEST:
        return f"it wins only with more than {SHORTEST} queries and keys"
    if call.is_varlen and any(
        MOST_UNEVEN * mean < most for mean, most in zip(mean_lengths(call), call.shape[-2:], strict=True)
    ):
        return f"max_seqlen is over {MOST_UNEVEN} times the mean length, so most of its tiles would be empty"
    if are_apart(call) and size <= WIDEST_PADDED:
        return f"it would pad heads of {size} to {width_of(size)}"
    if call.selection is not None and call.selection.shape[-1] * call.block_size < FEWEST_CHOSEN:
        return f"it wins only if a list has {FEWEST_CHOSEN} keys or more"
    setup = _set_up(call)
    if operation == "backward" and has_long_lists(setup, best_config(setup, "bwd_dkdv")[1]):
        return "with so few heads and chosen blocks, one that all queries chose would leave the GPU idle"
    if any(best_config(setup, kernel)[0] < LEAST_GAIN for kernel in KERNELS_OF[operation]):
        return "the call's tiles would leave too much of the GPU idle for it to gain"
    return None


def config(operation: str, call: Call, *tensors: Any) -> dict[Kernel, Config]:
    setup = _set_up(call)
    return {kernel: best_config(setup, kernel)[1] for kernel in KERNELS_OF[operation]}


def nth_config(number: int) -> Callable[..., dict[Kernel, Config]]:
    """For an override: the first (0) or the last (-1) of a call's configs, whatever its size."""
    return lambda operation, call, *_: {kernel: [*gains_for(call, kernel)][number] for kernel in KERNELS_OF[operation]}


def fill_of(call: Call, kernel: Kernel, config: Config) -> float:
    """For the tuner."""
    return fill(_set_up(call), kernel, config)


def kernels(operation: str, call: Call, *tensors: Any) -> list[str]:
    names = [kernel_name(kernel) for kernel in KERNELS_OF[operation]]
    return names + names[1:] * are_apart(call)


def forward(call: Call, outputs: Outputs, configs: dict[Kernel, Config]) -> None:
    from pullback.ops.attention.sm90 import launch

    launch.forward(setup := _set_up(late_checks.before_pass(call)), outputs, configs["fwd"])
    late_checks.after_forward(call, setup.call, outputs)


def backward(
    call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients, configs: dict[Kernel, Config]
) -> None:
    from pullback.ops.attention.sm90 import launch

    setup = _set_up(late_checks.before_pass(call))
    launch.backward(setup, Saved.of(outputs, cotangents, setup.axes), gradients, configs["bwd_dq"], configs["bwd_dkdv"])


def _set_up(call: Call) -> Setup:
    return set_up(call, ROWS, ROWS, scores_per_thread=ROWS * ROWS // 128)


def _unsupported_heads(call: Call) -> str | None:
    size = call.q.shape[-1]
    if call.q.itemsize != 2:
        return "it needs float16 or bfloat16"
    if size % 8 or not size == call.v.shape[-1] <= 256:
        return "it needs one head size for q and v, a multiple of 8 up to 256"
    return None


def _unsupported_selection(operation: str, call: Call) -> str | None:
    if call.selection is None:
        return None
    if call.block_size < ROWS or call.q.shape[-1] > 128 or call.is_varlen or any(map(is_pair_term, call.biases)):
        return "it takes chosen blocks of 64 or 128, with heads up to 128, no varlen batch and no bias over queries"
    if operation == "backward" and call.selection.shape[-3] > call.k.shape[-3]:
        return "the heads of a group must choose the same blocks"
    return "its offsets into the lists have 32 bits" if call.selection.numel() * call.block_size >= 2**31 else None


def _unsupported_biases(setup: Setup) -> str | None:
    call = setup.call
    pairs, others = ([bias for bias in call.biases if is_pair_term(bias) == is_pair] for is_pair in (True, False))
    if len(pairs) > 1 or len(others) > 1:  # their sum would round otherwise than in the other backend
        return "it takes at most one bias over queries and keys, and one over keys"
    if pairs and pairs[0].itemsize > 4:
        return "a bias over queries and keys must be 16- or 32-bit"
    if pairs and not setup.axes.shared:  # as large as the scores, so it is never copied
        if math.prod(pairs[0].shape[:-2]) != math.prod(setup.axes.sizes):
            return "a bias over queries and keys must be shared along a batch or head axis, or else by no matrices"
        if reason := _unsupported_strides({"a bias that is not shared": pairs[0]}):
            return reason
    for bias in others:
        is_by_key = varies(bias, -1) and (bias.ndim < 2 or bias.shape[-2] == 1)
        if not is_by_key or (varies(bias, -3) and bias.shape[-3] != call.k.shape[-3]):
            return "a bias that is not over queries and keys must be [..., Hkv or 1, 1, Lk]"
    return None


def _unsupported_shape(setup: Setup) -> str | None:
    call, sizes = setup.call, setup.axes.sizes
    if setup.compacts:
        return f"key masks on {long_length(current_gpu()):,} or more tokens use the triton backend's key compaction"
    if (matrices := math.prod(sizes[axis] for axis in three_axes(sizes) if axis is not None)) != math.prod(sizes):
        return "TMA takes at most three batch and head axes"
    sums = [4 * bias.numel() for bias in call.biases if is_pair_term(bias) and setup.axes.shared]
    numbers = LSE_PARTS + residual_words(call.v.shape[-1])
    rows = math.prod(call.q.shape[:-2]) * max(call.q.shape[-2], call.k.shape[-2]) + 128 * matrices
    if max([rows * numbers, *sums]) >= 2**31:
        return "its offsets into the LSE and the bias's gradient have 32 bits"
    return None


def _unsupported_strides(tensors: dict[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if not can_copy(tensor) or 0 in tensor.stride():  # a stride of 0 within one copy works, but is not documented
            return f"TMA needs the rows of {name} contiguous, aligned to 16 bytes and not expanded"
    return None


def _unsupported_bias_gradients(gradients: Gradients, setup: Setup) -> str | None:
    dbiases = sort_bias_gradients(gradients.biases, setup)
    if dbiases.ordered:
        return "it adds to the bias's gradient atomically, which is not deterministic and needs a padded copy"
    of_pairs = [own for own, bias in zip(gradients.biases, setup.call.biases, strict=True) if is_pair_term(bias)]
    if dbiases.by_row or any(not of_pairs or own is not of_pairs[0] for own in dbiases.stored):
        return "it has no gradient for a bias of this shape"
    return _unsupported_strides({"the bias's gradient": dbiases.stored[0]}) if dbiases.stored else None
