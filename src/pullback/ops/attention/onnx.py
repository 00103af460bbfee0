"""Attention in operators that ONNX has; see `runtime/onnx.py`. The graph stores the scores.

A varlen call is one matrix for each head, over all its tokens, with a mask between the sequences.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.attention.bitmask import MASK_BLOCK, PreparedMask
from pullback.ops.attention.call import Call
from pullback.ops.attention.checks import Options, check_term, with_options
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.block_layout.structure import HEADER
from pullback.runtime.softmax_checks import check_bool, named_terms

# The fields of a `Call` that this file honours. It takes the masks as they were given.
SUPPORTED = {
    *("scale", "softcap", "slopes", "sinks", "biases", "table", "seed", "dropout", "deterministic"),
    *("layout", "top_left", "left", "right", "cu_seqlens_q", "cu_seqlens_k", "varlen_shape"),
}


class _Scores(NamedTuple):
    """Where each score lies within its sequence."""

    heads: int
    query: Tensor  # [Lq, 1]
    key: Tensor  # [Lk]
    diagonal: Tensor  # [Lq, 1]: the key that each query is aligned with
    sequence: Tensor | None = None  # [Lq, 1] in a varlen call
    joined: Tensor | None = None  # whether a query and a key are in one sequence

    @staticmethod
    def of(call: Call) -> "_Scores":
        heads, queries, keys = int(call.q.shape[-3]), call.q.shape[-2], call.k.shape[-2]
        query, key = torch.arange(queries, device=call.q.device)[:, None], torch.arange(keys, device=call.q.device)
        if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
            return _Scores(heads, query, key, query if call.top_left else query + (keys - queries))
        bounds_q, bounds_k = (own.to(key) for own in (call.cu_seqlens_q, call.cu_seqlens_k))
        of_query, of_key = (query >= bounds_q[1:]).long().sum(-1, True), (key[:, None] >= bounds_k[1:]).long().sum(-1)
        last = bounds_q.shape[0] - 2
        sequence, joined = _at_most(of_query, last), (of_query == of_key) & (of_query <= last)
        within = query - bounds_q[sequence]
        diagonal = (
            within if call.top_left else query - bounds_q[sequence + 1] + (bounds_k[1:] - bounds_k[:-1])[sequence]
        )
        return _Scores(heads, within, key - bounds_k[of_key], diagonal, sequence, joined)

    def for_each_head(self, tensor: Tensor) -> Tensor:
        """One with the key heads, as one with the query heads."""
        if tensor.ndim < 3 or int(tensor.shape[-3]) in (1, self.heads):
            return tensor
        group = self.heads // int(tensor.shape[-3])
        return tensor.index_select(tensor.ndim - 3, torch.arange(self.heads, device=tensor.device) // group)

    def term(self, term: Tensor) -> Tensor:
        """A bias or mask that broadcasts to the scores."""
        if self.sequence is not None:
            term = term[(None,) * (4 - term.ndim)].transpose(0, 1)
            term = _looked_up(term, self.sequence, self.query, self.key)
        return self.for_each_head(term)

    def relative(self, table: Tensor, centre: int) -> Tensor:
        entries = self.key - self.diagonal + centre
        if self.sequence is None:
            return self.for_each_head(table.flatten(table.ndim - 2)[..., entries])
        table = table[(None,) * (4 - table.ndim)].transpose(0, 1).flatten(2)
        return self.for_each_head(_looked_up(table, self.sequence, entries.clamp(min=0)))

    def stored(self, layout: BlockLayout) -> Tensor:
        (heads, rows, columns), block = layout.shape, layout.block_size
        shape, places = (heads, rows // block, columns // block), layout._handle[HEADER:].to(self.key.device)
        blocks = places.new_zeros(math.prod(shape)).scatter(0, places, torch.ones_like(places)).view(shape) > 0
        return _looked_up(blocks, self.query // block, self.key // block)

    def unpacked(self, bits: Tensor) -> Tensor:
        """See `bitmask.py`. The TorchScript exporter has no bitwise operators."""
        powers = torch.tensor([2**bit for bit in range(MASK_BLOCK)], device=bits.device)
        words = bits.transpose(-1, -2).long()[..., None] + 2**MASK_BLOCK
        return torch.eq(words // powers % 2, 1).flatten(-2)


def _at_most(index: Tensor, most: int) -> Tensor:
    return torch.minimum(index, index.new_zeros(()) + most)


def _looked_up(table: Tensor, *indices: Tensor) -> Tensor:
    """`table[:, *indices]`. An index past the end reads the last entry, so an axis of size 1 broadcasts."""
    flat = _at_most(indices[0], table.shape[1] - 1)
    for axis, index in enumerate(indices[1:], 2):
        flat = flat * table.shape[axis] + _at_most(index, table.shape[axis] - 1)
    return table.flatten(1)[:, flat]


def _masks(call: Call, options: Options, where: _Scores) -> list[Tensor]:
    masks = []
    for name, mask in named_terms("mask", options.mask):
        if not isinstance(mask, PreparedMask):
            check_bool(name, mask)
        check_term(name, mask, call)
        if isinstance(mask, PreparedMask):
            tensors, keys = mask._tensors, (1, *mask.shape)[-1]
            mask = tensors[0] if len(tensors) == 1 else where.unpacked(tensors[0])[..., :keys]
            if len(tensors) > 1 and mask.shape[-1] < keys:  # it was expanded along the keys
                mask = mask[..., :1]
        masks.append(where.term(mask[(None,) * (2 - mask.ndim)]))
    return masks


def attend_for_onnx(call: Call, options: Options, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    call = with_options(call, options._replace(mask=None))
    if feature := call.missing_feature(SUPPORTED):
        raise NotImplementedError(f"attention with {feature} cannot be exported to ONNX")
    where, dtype = _Scores.of(call), call.accumulator_dtype
    q, k, v = (where.for_each_head(own.to(dtype)) for own in call[:3])

    scores = q @ k.transpose(-1, -2) * call.scale
    if call.softcap is not None:
        scores = (scores / call.softcap).tanh() * call.softcap
    for bias in call.biases:
        scores = scores + where.term(bias).to(dtype)
    if call.table is not None:
        scores = scores + where.relative(call.table, call.table_centre).to(dtype)
    if call.slopes is not None:
        scores = scores - where.term(call.slopes).to(dtype) * (where.key - where.diagonal).abs().to(dtype)

    masks = _masks(call, options, where)
    for mask in masks:  # a weight of 0 would not silence a NaN
        v = v.masked_fill(mask.float().sum(-2)[..., None] == 0, 0)
    masks += [] if where.joined is None else [where.joined]
    masks += [where.stored(options.layout)] if isinstance(options.layout, BlockLayout) else []
    masks += [] if call.left is None else [where.key >= where.diagonal - call.left]
    masks += [] if call.right is None else [where.key <= where.diagonal + call.right]
    for mask in masks:
        scores = scores.masked_fill(~mask, -math.inf)

    if call.sinks is not None:
        sinks = torch.zeros_like(scores[..., :1]) + call.sinks.to(dtype)
        if where.joined is not None and call.cu_seqlens_q is not None:  # tokens past the last sequence have none
            tokens = torch.arange(q.shape[-2], device=q.device)[:, None]
            sinks = sinks.masked_fill(tokens >= call.cu_seqlens_q[-1].to(tokens), -math.inf)
        scores = torch.cat((scores, sinks), -1)
    is_empty = scores.amax(-1, keepdim=True) == -math.inf
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    weights = weights if call.sinks is None else weights[..., :-1]
    if call.seed is not None:
        weights = weights.masked_fill(torch.rand_like(weights) < call.dropout, 0) / (1 - call.dropout)
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf) if return_lse else None
    return (weights @ v).to(call.q.dtype), lse
