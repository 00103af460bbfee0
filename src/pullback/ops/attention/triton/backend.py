"""The `triton` backend, as `dispatch.py` sees it."""

from typing import Any

from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs
from pullback.ops.attention.common import late_checks
from pullback.ops.attention.common.batch_axes import axes_of
from pullback.ops.attention.common.bias_gradients import sort_bias_gradients
from pullback.ops.attention.common.params import KERNELS_OF, Setup, set_up, traits_of
from pullback.ops.attention.common.softmax import Saved
from pullback.ops.attention.triton import bwd, fwd
from pullback.ops.attention.triton.bwd_dbias import pullback_attn_bwd_dbias, pullback_attn_bwd_dtable
from pullback.ops.attention.triton.bwd_dkdv import pullback_attn_bwd_dkdv
from pullback.ops.attention.triton.bwd_dq import pullback_attn_bwd_dq
from pullback.ops.attention.triton.fwd import pullback_attn_fwd
from pullback.ops.attention.triton.fwd_combine import pullback_attn_fwd_combine
from pullback.ops.attention.triton.heuristics import Configs, can_fit, configs_for
from pullback.ops.attention.triton.key_compaction import pullback_attn_compact_keys
from pullback.runtime.device import current_gpu

# The fields of a `Call` that these kernels honour.
SUPPORTED = {
    *("scale", "softcap", "slopes", "sinks", "biases", "table", "seed", "dropout", "deterministic"),
    *("key_masks", "mask_bits", "block_masks", "layout", "top_left", "left", "right"),
    *("cu_seqlens_q", "cu_seqlens_k", "varlen_shape", "selection", "block_size", "by_token", "has_backward"),
}


def unsupported(operation: str, call: Call, *tensors: Any) -> str | None:
    if reason := call.refusal(SUPPORTED):
        return reason
    traits = traits_of(call, axes_of(call))
    if not all(can_fit(kernel, traits, current_gpu()) for kernel in KERNELS_OF[operation]):
        return "heads this wide do not fit this GPU's shared memory"
    return None


def config(operation: str, call: Call, *tensors: Any) -> Configs:
    """Of all the kernels, whichever the pass, because staged biases are padded to the tiles of all."""
    return configs_for(traits_of(call, axes_of(call)), current_gpu())


def kernels(operation: str, call: Call, *tensors: Any) -> list[str]:
    setup = _set_up(call, configs := config(operation, call))
    if operation == "forward":
        main = [pullback_attn_fwd] + [pullback_attn_fwd_combine] * (fwd.splits_of(setup, configs.fwd) > 1)
    else:
        ordered = [pullback_attn_bwd_dbias] * bool(sort_bias_gradients(tensors[-1].biases, setup).ordered)
        ordered += [pullback_attn_bwd_dtable] * (tensors[-1].table is not None and setup.is_deterministic)
        main = [pullback_attn_bwd_dq, *ordered, *[pullback_attn_bwd_dkdv] * (1 + configs.bwd_dkdv.apart)]
    return [own.__name__ for own in [pullback_attn_compact_keys] * setup.compacts + main]


def forward(call: Call, outputs: Outputs, configs: Configs) -> None:
    fwd.forward(setup := _set_up(late_checks.before_pass(call), configs), outputs, configs.fwd)
    late_checks.after_forward(call, setup.call, outputs)


def backward(call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients, configs: Configs) -> None:
    setup = _set_up(late_checks.before_pass(call), configs)
    bwd.backward(setup, Saved.of(outputs, cotangents, setup.axes), gradients, configs)


def _set_up(call: Call, configs: Configs) -> Setup:
    tiles = configs.padding, configs.bwd_dq.block_m, configs.scores_per_thread(current_gpu())
    return set_up(call, *tiles, configs.bf16x6)
