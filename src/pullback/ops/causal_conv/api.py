"""The functions of the causal-conv1d package, with its arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.causal_conv import reference
from pullback.ops.causal_conv.call import WIDEST_FILTER, CausalConvolution, Decoding
from pullback.ops.causal_conv.checks import check_operand, checked_filter
from pullback.ops.causal_conv.ops import convolve, decode_operator
from pullback.ops.conv import api as conv
from pullback.runtime._torch_compat import has_derivative_transform, is_exporting_onnx
from pullback.runtime.checks import as_flag, check_tensor
from pullback.runtime.ops import needs_gradient, untracked
from pullback.runtime.plan import opaque, planned


@planned
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Filter each channel along its sequence, with no token seeing a later one.

    Args:
        x: `[batch, dim, seqlen]`, in either memory format. The result has its shape and dtype.
        weight: `[dim, width]`. Its last entry multiplies the current token.
        seq_idx: `[batch, seqlen]`: each token's document. A token reads only its own; a negative one gives 0.
        initial_states: `[batch, dim, width - 1]`: the tokens before x, of its first token's document.
        return_final_states: Also return the `initial_states` for what follows x, in `final_states_out` if given.
        activation: None, or `"silu"` or `"swish"`, which are the same.
    """
    silu = checked_filter(x, weight, bias, activation, ranks=(3,))
    states_shape = (x.shape[0], x.shape[1], weight.shape[1] - 1)
    check_operand("seq_idx", seq_idx, x, (x.shape[0], x.shape[2]), is_index=True)
    check_operand("initial_states", initial_states, x, states_shape)
    if as_flag("return_final_states", return_final_states):
        check_operand("final_states_out", final_states_out, x, states_shape)
        if final_states_out is not None and initial_states is not None:
            initial_states = initial_states.clone()  # the two may be one tensor, and the backward reads this
    call = CausalConvolution(x, weight, bias, seq_idx, initial_states, silu)
    if _needs_formula():
        out = reference.formula(call)
    elif weight.shape[1] > WIDEST_FILTER and seq_idx is None and x.numel() > 0:
        out = _in_pytorch(_as_depthwise, call)
    else:
        out = convolve(*call)
    if not return_final_states:
        return out
    final_states = _in_pytorch(_final_states, call)
    return out, final_states if final_states_out is None else final_states_out.copy_(final_states)


def _needs_formula() -> bool:
    return is_exporting_onnx() or (not torch.compiler.is_compiling() and has_derivative_transform())


def _in_pytorch(function: Callable[[Any], Tensor], call: Any) -> Tensor:
    """A plan calls it as it is."""
    return function(call) if torch.compiler.is_compiling() else opaque(function, call)


def _as_depthwise(call: CausalConvolution) -> Tensor:
    """For a filter that is too wide to fuse."""
    x, weight, bias, _, history, silu = call
    dtype, (channels, width) = torch.promote_types(x.dtype, weight.dtype), weight.shape
    given, left = (x, width - 1) if history is None else (torch.cat([history.to(x.dtype), x], 2), 0)
    operands = given.to(dtype), weight.to(dtype).unsqueeze(1), None if bias is None else bias.to(dtype)
    sums = conv.convolve(1, *operands, 1, ((left, 0),), 1, channels)
    return (F.silu(sums) if silu else sums).to(x.dtype)


def _final_states(call: CausalConvolution) -> Tensor:
    """With zeros for the tokens that are not of the last one's document."""
    (x, _, _, documents, history, _), reach = call, call.weight.shape[1] - 1
    last = x[..., -reach:] if reach else x[..., :0]
    joined = F.pad(last, (reach, 0)) if history is None else torch.cat([history.to(x.dtype), last], 2)
    states = joined[..., last.shape[2] :]
    if documents is None or x.shape[2] == 0:
        return states.clone()
    places = (torch.arange(-reach, 0, device=x.device) + x.shape[2]).clamp(min=0)
    return states.where(((documents[:, places] == documents[:, -1:]) & (documents[:, -1:] >= 0))[:, None], 0)


@planned
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Decode: filter the tokens that follow `conv_state`, and append them to it in place.

    Args:
        x: `[batch, dim]`, or `[batch, dim, seqlen]`.
        conv_state: `[batch, dim, at least width - 1]`, with the latest token last.
        cache_seqlens: `[batch]`. If given, the state is a ring, and x goes in from `cache_seqlens % its length`.
        conv_state_indices: `[batch]`: each sample's own entry of a larger state. A negative one gives 0.
    """
    silu = checked_filter(x, weight, bias, activation, ranks=(2, 3))
    check_tensor("conv_state", conv_state)
    if conv_state.ndim != 3 or conv_state.shape[2] < weight.shape[1] - 1:
        raise ValueError(
            f"conv_state must be [batch, dim, at least {weight.shape[1] - 1}], but is {list(conv_state.shape)}"
        )
    entries = x.shape[0] if conv_state_indices is None else max(conv_state.shape[0], 1)
    check_operand("conv_state", conv_state, x, (entries, x.shape[1], conv_state.shape[2]))
    if any(size > 1 and stride == 0 for size, stride in zip(conv_state.shape, conv_state.stride(), strict=True)):
        raise ValueError("conv_state is written in place, so it must not be expanded")
    check_operand("cache_seqlens", cache_seqlens, x, x.shape[:1], is_index=True)
    check_operand("conv_state_indices", conv_state_indices, x, x.shape[:1], is_index=True)
    tokens = x if x.ndim == 3 else x.unsqueeze(2)
    call = Decoding(tokens, conv_state, weight, bias, cache_seqlens, conv_state_indices, silu)
    if _needs_formula() or any(map(needs_gradient, (x, conv_state, weight, bias))):
        out = _in_pytorch(reference.decoded, call)
    else:
        out = untracked(decode_operator, *call)
    return out if x.ndim == 3 else out.select(2, 0)
