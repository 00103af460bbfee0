"""The launchers, under the names that `reference.py` has. Importing this needs Triton."""

from pullback.ops.attention import reference
from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs
from pullback.ops.attention.triton import bwd as backward_pass
from pullback.ops.attention.triton import fwd as forward_pass
from pullback.ops.attention.triton import varlen_check as late_check
from pullback.ops.attention.triton.heuristics import Plan
from pullback.ops.attention.triton.pack_mask import pack_mask
from pullback.ops.attention.varlen import is_on_host, with_bounds_on_device
from pullback.ops.block_layout.structure import structure_of
from pullback.runtime.device import current_gpu, launching_on
from pullback.runtime.plan import opaque

__all__ = ["backward", "forward", "pack_mask"]


def for_launchers(call: Call) -> Call:
    if call.is_packed:
        opaque(late_check.raise_reported, call.q.device)
    call = with_bounds_on_device(call)
    return call if call.layout is None else call._replace(layout=opaque(structure_of, call.layout))


def forward(call: Call, outputs: Outputs, plan: Plan | None = None) -> None:
    """The tuner passes a `plan` of its own."""
    forward_pass.forward(launched := for_launchers(call), outputs, plan)
    if call.query_bounds is not None and not is_on_host(call.query_bounds):
        late_check.check_bounds(launched, outputs)


def _is_too_wide(call: Call) -> bool:
    """For the backward kernels on a T4, where 16 rows each of q, k, v and dout would fill shared memory."""
    if call.q.itemsize < 4 or min(call.q.shape[-1], call.v.shape[-1]) <= 192:
        return False
    with launching_on(call.q.device):
        return current_gpu().is_before_ampere


def backward(
    call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients, plan: Plan | None = None
) -> None:
    if _is_too_wide(call):
        opaque(reference.backward, call, outputs, cotangents, gradients)
        return
    # The cotangent of a sum is one expanded number, which the kernels would load element by element.
    dout = cotangents.out if cotangents.out.stride(-1) == 1 else cotangents.out.contiguous()
    dlse = None if cotangents.lse is None else cotangents.lse.unsqueeze(-2)
    backward_pass.backward(for_launchers(call), outputs, dout, dlse, gradients, plan)
