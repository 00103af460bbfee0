"""Attention in PyTorch operators: the specification, and the `pytorch` backend.

It works through the queries in chunks, and the backward computes each chunk's probabilities again, so memory does
not grow with Lq * Lk. Under a layout a chunk takes only the keys that some head needs. Every tensor here
is viewed as `[..., Hkv, group, rows, columns]`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.attention.bitmask import HIDES, KEEPS, MASK_BLOCK, unpack
from pullback.ops.attention.call import (
    FINITE_BITS,
    LSE_PARTS,
    Call,
    Cotangents,
    Gradients,
    Outputs,
    matrix_shape,
    split_heads,
    varies,
)
from pullback.ops.attention.varlen import checked_spans
from pullback.ops.block_layout.selection import as_blocks, check_lists
from pullback.ops.block_layout.structure import Structure
from pullback.runtime.random import random_words, threshold_of
from pullback.runtime.sizes import ceil_div

# The fields of a `Call` that this file honours.
SUPPORTED = {
    *("scale", "softcap", "slopes", "sinks", "biases", "table", "seed", "dropout", "deterministic"),
    *("key_masks", "mask_bits", "block_masks", "layout", "top_left", "left", "right"),
    *("cu_seqlens_q", "cu_seqlens_k", "varlen_shape", "selection", "block_size", "by_token", "has_backward"),
}


SCORES_PER_CHUNK = 2**22
ROWS_TOGETHER = 64  # under a layout; fewer would spend their time in Python


class Chunk(NamedTuple):
    rows: slice
    keys: slice | Tensor
    stored: Tensor | None = None  # which of its scores the layout has


class Span(NamedTuple):
    """One sequence of a varlen call, or the whole of any other."""

    call: Call
    sample: tuple[int, ...]  # its place along the leading axes
    queries: slice
    keys: slice

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    @property
    def diagonal(self) -> int:
        return 0 if self.call.top_left else self.lengths[1] - self.lengths[0]

    def of_queries(self, tensor: Tensor, rows: slice) -> Tensor:
        return split_heads(tensor, self.call)[..., self.queries, :][..., rows, :]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return split_heads(tensor, self.call)[..., self.keys, :]

    def of_sample(self, term: Tensor) -> Tensor:
        term = split_heads(term, self.call)
        return term[tuple(slice(at, at + 1) if size > 1 else slice(1) for at, size in zip(self.sample, term.shape))]  # noqa: B905

    def within(self, term: Tensor, chunk: Chunk) -> tuple[Any, ...]:
        """The index of a chunk in a bias or mask."""
        rows, keys = matrix_shape(term)
        return ..., chunk.rows if rows > 1 else slice(1), chunk.keys if keys > 1 else slice(self.lengths[1])

    def of_term(self, term: Tensor, chunk: Chunk) -> Tensor:
        return self.of_sample(term)[self.within(term, chunk)]

    def chunks(self) -> Iterator[Chunk]:
        if self.call.layout is not None:
            return self._chunks_in(self.call.layout)
        return (Chunk(rows, slice(self.lengths[1])) for rows in self._cut(0, *self.lengths))

    def _cut(self, first: int, end: int, keys: int) -> Iterator[slice]:
        step = max(1, SCORES_PER_CHUNK // max(math.prod(self.call.q.shape[:-2]) * keys, 1))
        return (slice(start, min(start + step, end)) for start in range(first, end, step))

    def _chunks_in(self, structure: Structure) -> Iterator[Chunk]:
        (queries, keys), block, (head, row, column) = self.lengths, structure.block, structure.places
        each, device = max(ROWS_TOGETHER // block, 1), self.call.q.device
        by_rows = np.split(row.argsort(), np.bincount(row // each, minlength=structure.rows).cumsum())
        for first, own in zip(range(0, queries, each * block), by_rows, strict=False):
            columns, place = np.unique(column[own], return_inverse=True)
            blocks = np.zeros((structure.heads, each, len(columns), block), dtype=bool)
            blocks[head[own], row[own] % each, place] = True
            positions = columns[:, None] * block + np.arange(block)
            needed, stored = (torch.tensor(x[..., positions < keys], device=device) for x in (positions, blocks))
            for rows in self._cut(first, min(first + each * block, queries), positions.size):
                yield Chunk(rows, needed, stored[:, torch.arange(rows.start, rows.stop) // block % each])

    def positions(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        device, keys = self.call.q.device, chunk.keys
        queries = torch.arange(chunk.rows.start, chunk.rows.stop, device=device)[:, None]
        return queries, keys if isinstance(keys, Tensor) else torch.arange(self.lengths[1], device=device)

    def offsets(self, chunk: Chunk) -> Tensor:
        """How far each key lies past the one that its query is aligned with."""
        query, key = self.positions(chunk)
        return key - query - self.diagonal


def forward(call: Call, outputs: Outputs) -> None:
    if call.selection is not None:
        check_lists(call.selection, call.key_blocks)
    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call):
            k, v = _keys_and_values(span)
            for chunk in span.chunks():
                out, row_max, total = _attend(span, chunk, k, v)
                span.of_queries(outputs.out, chunk.rows).copy_(out)
                residual = [_residual(out, call.q.dtype)] if call.keeps_residual else []
                span.of_queries(outputs.statistics.mT, chunk.rows).copy_(
                    torch.cat((row_max, total.log(), *residual), -1)
                )


def _residual(out: Tensor, dtype: torch.dtype) -> Tensor:
    """For a backward in kernels; see common/residual.py. The one here finds delta without the output."""
    step = int(torch.finfo(dtype).eps * 2**20)
    nibbles = (F.pad(out, (0, -out.shape[-1] % 32)).view(torch.int32).long() + step // 2) // step & 15
    shifts = 4 * torch.arange(8, device=out.device).view(4, 1, 2)
    words = (torch.unflatten(nibbles, -1, (-1, 4, 4, 2)) << shifts).sum((-3, -1)).flatten(-2)
    return (words & FINITE_BITS).int().view(torch.float32)


def _attend(span: Span, chunk: Chunk, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk's output, row max and row sum. It changes nothing in place, so `torch.func` can transform it."""
    call, sinks, k, v = span.call, _sinks(span), k[..., chunk.keys, :], v[..., chunk.keys, :]
    scores = _scores(span, chunk, _capped(span, span.of_queries(call.q, chunk.rows).to(k.dtype), k))
    row_max = sinks.detach().clamp(min=torch.finfo(k.dtype).min).expand(*scores.shape[:-1], 1)
    if scores.shape[-1] > 0:
        row_max = row_max.maximum(scores.detach().amax(-1, keepdim=True))
    weights = (scores - row_max).exp()
    total = weights.sum(-1, keepdim=True) + (sinks - row_max).exp()
    if call.seed is not None:
        weights = weights * _dropout_factors(span, call.seed, chunk)
    return weights @ v / total.masked_fill(total == 0, 1), row_max, total


def pieces(call: Call) -> Iterator[Callable[[Call], tuple[Tensor, Tensor]]]:
    """For `runtime/higher_order.py`: each chunk's output and LSE, with zeros for all other rows."""
    rows = call.q.shape[:-1]
    yield lambda call: (
        call.q.new_zeros((*rows, call.v.shape[-1])),
        call.q.new_zeros(rows, dtype=call.accumulator_dtype),
    )

    def piece(span: Span, chunk: Chunk, call: Call) -> tuple[Tensor, Tensor]:
        span = span._replace(call=call)
        out, row_max, total = _attend(span, chunk, *_keys_and_values(span))
        lse = row_max + total.masked_fill(total == 0, 1).log()  # a row with no key has no derivative
        first, end = span.queries.start + chunk.rows.start, span.queries.start + chunk.rows.stop
        out, lse = (
            F.pad(own.reshape(*rows[:-1], end - first, -1), (0, 0, first, rows[-1] - end)) for own in (out, lse)
        )
        return out.to(call.q.dtype), lse.squeeze(-1)

    yield from (functools.partial(piece, span, chunk) for span in _spans(call) for chunk in span.chunks())


def backward(call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients) -> None:
    summed = [gradients.k, gradients.v, gradients.sinks, gradients.table, *gradients.biases]
    sums = [None if x is None else torch.zeros_like(x, dtype=call.accumulator_dtype) for x in summed]
    dk, dv, dsinks, dtable, *dbiases = sums
    assert dk is not None and dv is not None

    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call):
            all_k, all_v = _keys_and_values(span)
            for chunk in span.chunks():
                rows, k, v = chunk.rows, all_k[..., chunk.keys, :], all_v[..., chunk.keys, :]
                q, dout = (span.of_queries(x, rows).to(k.dtype) for x in (call.q, cotangents.out))
                row_max, log_sum = span.of_queries(outputs.statistics.mT, rows)[..., :LSE_PARTS].split(1, -1)
                empty = log_sum == -math.inf
                capped = _capped(span, q, k)
                slope = 1 if call.softcap is None else 1 - (capped / call.softcap).square_()
                weights = _scores(span, chunk, capped).sub_(row_max).sub_(log_sum.masked_fill(empty, 0)).exp_()
                dweights, dropped = dout @ v.mT, weights
                if call.seed is not None:
                    factors = _dropout_factors(span, call.seed, chunk)
                    dweights, dropped = dweights * factors, weights * factors
                delta = (weights * dweights).sum(-1, keepdim=True)
                if cotangents.lse is not None:
                    delta -= span.of_queries(cotangents.lse.unsqueeze(-1), rows).masked_fill(empty, 0)
                dscores = dweights.sub_(delta).mul_(weights)

                for dbias in dbiases:
                    if dbias is not None:
                        _add_reduced(span.of_sample(dbias), span.within(dbias, chunk), dscores)
                if dtable is not None:
                    _add_diagonals(span.of_sample(dtable), span.offsets(chunk) + call.table_centre, dscores)
                if dsinks is not None:
                    sunk = (_sinks(span) - row_max - log_sum.masked_fill(empty, 0)).exp()
                    _add_reduced(span.of_sample(dsinks), ..., -sunk * delta)
                dqk = dscores.mul_(slope * call.scale)
                span.of_queries(gradients.q, rows).copy_(dqk @ k)
                _add_reduced(span.of_keys(dk), np.s_[..., chunk.keys, :], dqk.mT @ q)
                _add_reduced(span.of_keys(dv), np.s_[..., chunk.keys, :], dropped.mT @ dout)

    for gradient, total in zip(summed, sums, strict=True):
        if gradient is not None and total is not None:
            gradient.copy_(total)


def _spans(call: Call) -> list[Span]:
    if call.is_varlen:
        samples = itertools.product(*map(range, call.shape[:-3]))
        spans = [Span(call, sample, *own) for sample, own in zip(samples, checked_spans(call), strict=True)]
    else:
        spans = [Span(call, (), slice(0, call.shape[-2]), slice(0, call.shape[-1]))]
    return [span for span in spans if span.lengths[0] > 0 and call.q.numel() > 0]


def _keys_and_values(span: Span) -> tuple[Tensor, Tensor]:
    """Keys that a key-only mask hides are zeroed with their values: a weight of 0 would not silence a NaN."""
    k, v = (span.of_keys(x).to(span.call.accumulator_dtype) for x in (span.call.k, span.call.v))
    for mask in span.call.key_masks:
        kept = span.of_sample(mask)[..., : span.lengths[1]].mT
        k, v = k.where(kept, 0), v.where(kept, 0)
    return k, v


def _sinks(span: Span) -> Tensor:
    call = span.call
    if call.sinks is None:
        return call.q.new_full((), -math.inf, dtype=call.accumulator_dtype)
    return span.of_sample(call.sinks).to(call.accumulator_dtype)


def _capped(span: Span, q: Tensor, k: Tensor) -> Tensor:
    scores, softcap = q @ k.mT * span.call.scale, span.call.softcap
    return scores if softcap is None else (scores / softcap).tanh() * softcap


def _scores(span: Span, chunk: Chunk, scores: Tensor) -> Tensor:
    """With the biases and masks."""
    call, (query, key) = span.call, span.positions(chunk)
    diagonal = query + span.diagonal
    for bias in call.biases:
        scores = (scores + span.of_term(bias, chunk)).to(scores.dtype)
    if call.table is not None:
        scores = scores + span.of_sample(call.table).to(scores.dtype)[..., 0, span.offsets(chunk) + call.table_centre]
    if call.slopes is not None:
        scores = scores - span.of_sample(call.slopes).to(scores.dtype) * span.offsets(chunk).abs()
    for mask in call.key_masks:
        scores = scores.masked_fill(~span.of_term(mask, chunk), -math.inf)
    for bits in call.mask_bits:
        words = span.of_sample(bits)[..., chunk.rows if varies(bits, -1) else slice(1)]
        scores = scores.masked_fill(~unpack(words, key), -math.inf)
    if chunk.stored is not None:
        scores = scores.masked_fill(~split_heads(chunk.stored, call), -math.inf)
    if call.selection is not None:
        kept = as_blocks(span.of_sample(call.selection)[..., query[:, 0] // call.list_rows, :], call.key_blocks)
        scores = scores.masked_fill(~kept[..., key // call.block_size], -math.inf)
    if call.left is not None:
        scores = scores.masked_fill(key < diagonal - call.left, -math.inf)
    if call.right is not None:
        scores = scores.masked_fill(key > diagonal + call.right, -math.inf)
    return scores


def _dropout_factors(span: Span, seed: Tensor, chunk: Chunk) -> Tensor:
    call = span.call
    streams = torch.arange(math.prod(call.shape[:-2]), device=seed.device).view(*call.shape[:-2], 1, 1)
    words = random_words(seed, span.of_sample(streams), *span.positions(chunk))
    return (words >> 1 >= threshold_of(call.dropout)).to(call.accumulator_dtype) / (1 - call.dropout)


def _add_reduced(total: Tensor, index: Any, part: Tensor) -> None:
    own = total[index]
    total[index] = own.add_(part.sum_to_size(own.shape))


def _add_diagonals(dtable: Tensor, entries: Tensor, dscores: Tensor) -> None:
    """A chunk is summed apart, for one chain of roundings along a whole diagonal would err more."""
    parts = dscores.sum_to_size(*dtable.shape[:-2], *entries.shape).flatten(-2).unsqueeze(-2)
    dtable += torch.zeros_like(dtable).index_add_(-1, entries.flatten(), parts)


def pack_mask(mask: Tensor, bits: Tensor, block_mask: Tensor) -> None:
    mask = mask.expand(*mask.shape[:-1], MASK_BLOCK) if mask.shape[-1] == 1 else mask
    *batch, queries, keys = mask.shape
    values = 1 << torch.arange(MASK_BLOCK, dtype=torch.int32, device=mask.device)
    step = max(1, SCORES_PER_CHUNK // (math.prod(batch) * keys * MASK_BLOCK))
    for row in range(0, ceil_div(queries, MASK_BLOCK), step):
        rows = slice(row * MASK_BLOCK, (row + step) * MASK_BLOCK)
        part = mask[..., rows, :]
        kept, hidden = (
            F.pad(x, (0, -keys % MASK_BLOCK, 0, -part.shape[-2] % MASK_BLOCK)).unflatten(-1, (-1, MASK_BLOCK))
            for x in (part, ~part)
        )
        bits[..., rows] = (kept * values).sum(-1, dtype=torch.int32).mT[..., : part.shape[-2]]
        keeps, hides = (x.any(-1).unflatten(-2, (-1, MASK_BLOCK)).any(-2) for x in (kept, hidden))
        block_mask[..., row : row + step, :] = keeps * KEEPS + hides * HIDES
