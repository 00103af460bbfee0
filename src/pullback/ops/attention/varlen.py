"""`cu_seqlens` on the host: checked, and sent to the device."""

import itertools

from torch import Tensor

from pullback.ops.attention.call import Call
from pullback.runtime.plan import opaque
from pullback.runtime.uploads import is_capturing


def is_on_host(bounds: Tensor) -> bool:
    """Then they are checked before the launch. `common/late_checks.py` checks the others."""
    return bounds.is_cpu


def checked_spans(call: Call) -> list[tuple[slice, slice]]:
    """Each sequence's queries and keys. This reads the bounds, so for those on a GPU it waits."""
    assert call.cu_seqlens_q is not None and call.cu_seqlens_k is not None
    queries = _spans("q", call.cu_seqlens_q, call.q.shape[-2], call.shape[-2])
    return list(zip(queries, _spans("k", call.cu_seqlens_k, call.k.shape[-2], call.shape[-1]), strict=True))


def with_cu_seqlens_on_device(call: Call) -> Call:
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        return call
    bounds = [call.cu_seqlens_q, call.cu_seqlens_k]
    if is_on_host(call.cu_seqlens_q):
        opaque(_check_on_host, call)
        # The GPU reads pinned memory after the call has returned, when the caller may have written to it.
        bounds = [x.clone().to(call.q.device, non_blocking=True) for x in bounds]
    return call._replace(cu_seqlens_q=bounds[0].contiguous(), cu_seqlens_k=bounds[1].contiguous())


def _check_on_host(call: Call) -> None:
    if is_capturing(call.q.device):
        raise ValueError("cu_seqlens_q and cu_seqlens_k must be on the GPU in a CUDA graph, but are on the CPU")
    checked_spans(call)


def error_of(side: str, number: int, start: int, end: int, total: int, longest: int) -> str | None:
    """What is wrong with one sequence's queries ("q") or keys ("k")."""
    name = f"cu_seqlens_{side}"
    if number == 0 and start != 0:
        return f"{name} must start at 0, but starts at {start}"
    if end < start:
        return f"{name} must not decrease, but entry {number + 1} is {end}, after {start}"
    if end > total:
        return f"{name} must stay within {side}'s {total} tokens, but entry {number + 1} is {end}"
    if end - start > longest:
        return f"max_seqlen_{side} is {longest}, but {name} gives sequence {number} {end - start} tokens"
    return None


def _spans(side: str, bounds: Tensor, total: int, longest: int) -> list[slice]:
    values = bounds.tolist()
    pairs = list(itertools.pairwise(values))
    for number, (start, end) in enumerate(pairs or [(values[0], values[0])]):
        if error := error_of(side, number, start, end, total, longest):
            raise ValueError(error)
    return list(itertools.starmap(slice, pairs))
