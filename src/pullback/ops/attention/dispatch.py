"""Which kernel an attention call gets. The forward and the backward choose apart, for all backends save the same LSE.

    sm90      warp-specialized, for Hopper: where it has the call's features and is expected to win
    triton    any GPU, and every feature
    pytorch   CPUs, float64 and empty calls

Each folder's `backend.py` says what it supports, and why it refuses the rest. `runtime/dispatch.py` asks them in turn.
"""

from collections.abc import Iterator
from typing import Any

from pullback.ops.attention import reference
from pullback.ops.attention.call import Call, Cotangents, empty_gradients, empty_outputs
from pullback.ops.attention.varlen import checked_spans, is_on_host
from pullback.runtime.dispatch import PYTORCH, Dispatcher, Route
from pullback.runtime.ops import needs_gradient
from pullback.runtime.plan import opaque

DISPATCHER = Dispatcher(
    "attention",
    {"sm90": "pullback.ops.attention.sm90.backend", "triton": "pullback.ops.attention.triton.backend"},
    reference,
)
MASK_DISPATCHER = Dispatcher("attention", {"triton": "pullback.ops.attention.triton.pack_mask"}, reference)


def run_pass(operation: str, call: Call, *tensors: Any) -> None:
    """The forward takes `Outputs`; the backward those, `Cotangents` and `Gradients`."""
    call = call.with_structure()
    choice = DISPATCHER.choose(operation, call.q, call, *tensors)
    if choice.backend != PYTORCH:
        choice.run(call, *tensors, choice.config)
    elif feature := call.missing_feature(reference.SUPPORTED):
        raise NotImplementedError(f"no backend for this call supports {feature}")
    else:
        opaque(choice.run, call, *tensors)


def explain_passes(call: Call) -> Iterator[Route]:
    """The backward's route is for a cotangent that lies in memory as the output does."""
    if call.cu_seqlens_q is not None and is_on_host(call.cu_seqlens_q):
        checked_spans(call)
    call, outputs = call.with_structure(), empty_outputs(call)
    yield DISPATCHER.explain("forward", call.q, call, outputs)
    wanted = [needs_gradient(term) for term in call.learned_terms]
    if any(wanted) or any(map(needs_gradient, (call.q, call.k, call.v))):
        tensors = outputs, Cotangents(outputs.out, None), empty_gradients(call, wanted)
        yield DISPATCHER.explain("backward", call.q, call, *tensors)
