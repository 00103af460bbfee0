"""The sequences of a packed call, on the host."""

import itertools

from torch import Tensor

from pullback.ops.attention.call import Call


def checked_spans(call: Call) -> list[tuple[slice, slice]]:
    """Each sequence's queries and keys. This reads the bounds, so for those on a GPU it waits."""
    assert call.query_bounds is not None and call.key_bounds is not None
    queries = _spans("q", call.query_bounds, call.q.shape[-2], call.shape[-2])
    return list(zip(queries, _spans("k", call.key_bounds, call.k.shape[-2], call.shape[-1]), strict=True))


def with_bounds_on_device(call: Call) -> Call:
    """Bounds on the CPU are checked first. Kernels clamp the others."""
    if call.query_bounds is None or call.key_bounds is None:
        return call
    if call.query_bounds.is_cpu:
        checked_spans(call)
    query_bounds, key_bounds = (x.to(call.q.device, non_blocking=True) for x in (call.query_bounds, call.key_bounds))
    return call._replace(query_bounds=query_bounds.contiguous(), key_bounds=key_bounds.contiguous())


def _spans(side: str, bounds: Tensor, total: int, longest: int) -> list[slice]:
    name, values = f"cu_seqlens_{side}", bounds.tolist()
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, but starts at {values[0]}")
    spans = list(itertools.starmap(slice, itertools.pairwise(values)))
    for number, span in enumerate(spans):
        if span.stop < span.start:
            raise ValueError(f"{name} must not decrease, but entry {number + 1} is {span.stop}, after {span.start}")
        if span.stop > total:
            raise ValueError(f"{name} must stay within {side}'s {total} tokens, but entry {number + 1} is {span.stop}")
        if (length := span.stop - span.start) > longest:
            raise ValueError(f"max_seqlen_{side} is {longest}, but {name} gives sequence {number} {length} tokens")
    return spans
