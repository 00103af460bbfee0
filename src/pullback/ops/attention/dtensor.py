"""Attention on DTensors. It divides along the leading axes, and along the heads where groups stay whole."""

import functools
from typing import Any

from torch import Tensor

from pullback.ops.attention.autograd import attend
from pullback.ops.attention.bitmask import PreparedMask
from pullback.ops.attention.call import Call
from pullback.ops.attention.checks import (
    Options,
    check_term,
    checked_layout,
    checked_sinks,
    checked_slopes,
    checked_table,
    with_options,
)
from pullback.ops.attention.terms import ALiBi, RelativeBias
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.block_layout.selection import BlockSelection
from pullback.runtime.checks import check_tensor
from pullback.runtime.dtensors import Division, is_dtensor
from pullback.runtime.softmax_checks import named_terms


def has_dtensor(call: Call, options: Options) -> bool:
    terms = [own for given in options[:2] for own in (given if isinstance(given, (tuple, list)) else (given,))]
    terms = [
        own.table if isinstance(own, RelativeBias) else own.slopes if isinstance(own, ALiBi) else own for own in terms
    ]
    return any([is_dtensor(own) for own in (call.q, call.k, call.v, options.sinks, *terms)])  # noqa: C419


def attend_in_parts(call: Call, options: Options, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, head_axis = call.q, call.q.ndim - 3
    if call.is_varlen:
        raise TypeError("attention_varlen takes no DTensor. Pass each rank's own sequences, or heads, as plain tensors")
    if not is_dtensor(q):
        raise TypeError("q must be a DTensor if any other argument is, for its placements divide the work")
    heads, kv_heads = q.shape[-3], call.k.shape[-3]

    def divides(axis: int, parts: int) -> bool:
        keeps_groups = kv_heads == heads or (heads if kv_heads == 1 else kv_heads) % parts == 0
        return axis < head_axis or (axis == head_axis and keeps_groups)

    division = Division.of(q, divides)

    def local(name: str, tensor: Any) -> Any:
        def axis_of(axis: int) -> int | None:
            own = axis - q.ndim + len(tensor.shape)
            return own if own >= 0 and (tensor.shape[own] != 1 or q.shape[axis] == 1) else None

        if not isinstance(tensor, PreparedMask):
            return division.local(name, tensor, axis_of)
        if any(axis is not None and axis_of(axis) is not None for axis in division.axes):
            raise ValueError(f"{name} is prepared, and so must have size 1 along the axes that q is sharded on")
        return tensor

    def local_term(name: str, term: Any) -> Any:
        """It is checked whole, so that all ranks agree."""
        if isinstance(term, RelativeBias):
            return RelativeBias(local(name, checked_table(name, term, call))[..., 0, :])
        if isinstance(term, ALiBi):
            return ALiBi(local(name, checked_slopes(name, term, call))[..., 0, 0])
        if not isinstance(term, PreparedMask):
            check_tensor(name, term)
        check_term(name, term, call)
        return local(name, term)

    def terms(kind: str, given: object) -> list[Any]:
        return [local_term(name, term) for name, term in named_terms(kind, given)]

    options = options._replace(bias=terms("bias", options.bias), mask=terms("mask", options.mask))
    if options.sinks is not None:
        options = options._replace(sinks=local("sinks", checked_sinks(options.sinks, q))[:, 0, 0])
    if isinstance(options.layout, BlockSelection):
        raise TypeError("blocks chosen on the device take no DTensor. Pass each rank's own part as plain tensors")
    if options.layout is not None:
        checked_layout(options.layout, call)
        if options.layout.shape[0] > 1 and head_axis in division.axes:
            options = options._replace(layout=_heads_of(options.layout, division.span(head_axis, heads)))
    own = with_options(Call(local("q", q), local("k", call.k), local("v", call.v)), options)
    # Ranks that are seeded alike would drop the same weights in different parts.
    out, lse = attend(own if own.seed is None else own._replace(seed=own.seed + division.part), return_lse)
    rows = q.shape[:-1]
    return division.joined(out, (*rows, out.shape[-1])), None if lse is None else division.joined(lse, rows)


@functools.lru_cache(maxsize=16)
def _heads_of(layout: BlockLayout, heads: range) -> BlockLayout:
    """One head serves a rank that has none."""
    blocks = layout.blocks[heads.start : heads.stop] if heads else layout.blocks[:1]
    return BlockLayout(blocks, layout.block_size, causal=layout.causal)
