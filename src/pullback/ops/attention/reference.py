"""Attention in PyTorch operators: the specification, and the path for CPUs and for float64.

It works through the queries in chunks, and the backward computes each chunk's probabilities again, so memory does
not grow with Lq * Lk. Every tensor here is viewed as `[..., Hkv, group, rows, columns]`.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.attention.call import Call, Cotangents, Gradients, Outputs, split_heads, varies
from pullback.ops.attention.masks import unpack
from pullback.ops.attention.sequences import checked_spans
from pullback.runtime.random import random_words, threshold_of

SCORES_PER_CHUNK = 2**22


class Span(NamedTuple):
    """One sequence of a packed call, or the whole of any other."""

    call: Call
    sample: tuple[int, ...]  # its place along the leading axes
    queries: slice
    keys: slice

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def of_queries(self, tensor: Tensor, rows: slice) -> Tensor:
        return split_heads(tensor, self.call)[..., self.queries, :][..., rows, :]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return split_heads(tensor, self.call)[..., self.keys, :]

    def of_sample(self, term: Tensor) -> Tensor:
        term = split_heads(term, self.call)
        return term[tuple(slice(at, at + 1) if size > 1 else slice(1) for at, size in zip(self.sample, term.shape))]  # noqa: B905

    def of_term(self, term: Tensor, rows: slice) -> Tensor:
        term = self.of_sample(term)
        return term[..., rows if term.shape[-2] > 1 else slice(1), : self.lengths[1]]

    def chunks(self) -> Iterator[slice]:
        queries, keys = self.lengths
        step = max(1, SCORES_PER_CHUNK // max(math.prod(self.call.q.shape[:-2]) * keys, 1))
        return (slice(start, min(start + step, queries)) for start in range(0, queries, step))

    def positions(self, rows: slice) -> tuple[Tensor, Tensor]:
        device = self.call.q.device
        return torch.arange(rows.start, rows.stop, device=device)[:, None], torch.arange(self.lengths[1], device=device)


def forward(call: Call, outputs: Outputs) -> None:
    lowest = torch.finfo(call.accumulator_dtype).min
    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call):
            k, v = _keys_and_values(span)
            sinks = _sinks(span)
            for rows in span.chunks():
                scores = _scores(span, rows, _capped(span, span.of_queries(call.q, rows).to(k.dtype), k))
                largest = sinks.clamp(min=lowest).expand(*scores.shape[:-1], 1)
                if span.lengths[1] > 0:
                    largest = largest.maximum(scores.amax(-1, keepdim=True))
                weights = scores.sub_(largest).exp_()
                total = weights.sum(-1, keepdim=True) + (sinks - largest).exp()
                if call.seed is not None:
                    weights *= _dropout_factors(span, call.seed, rows)
                span.of_queries(outputs.out, rows).copy_(weights @ v / total.masked_fill(total == 0, 1))
                span.of_queries(outputs.statistics.mT, rows).copy_(torch.cat((largest, total.log()), -1))


def backward(call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients) -> None:
    summed = [gradients.k, gradients.v, gradients.sinks, *gradients.biases]
    sums = [None if x is None else torch.zeros_like(x, dtype=call.accumulator_dtype) for x in summed]
    dk, dv, dsinks, *dbiases = sums
    assert dk is not None and dv is not None

    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call):
            k, v = _keys_and_values(span)
            for rows in span.chunks():
                q, dout = (span.of_queries(x, rows).to(k.dtype) for x in (call.q, cotangents.out))
                largest, log_total = span.of_queries(outputs.statistics.mT, rows).split(1, -1)
                empty = log_total == -math.inf
                capped = _capped(span, q, k)
                slope = 1 if call.softcap is None else 1 - (capped / call.softcap).square_()
                weights = _scores(span, rows, capped).sub_(largest).sub_(log_total.masked_fill(empty, 0)).exp_()
                dweights, dropped = dout @ v.mT, weights
                if call.seed is not None:
                    factors = _dropout_factors(span, call.seed, rows)
                    dweights, dropped = dweights * factors, weights * factors
                delta = (weights * dweights).sum(-1, keepdim=True)
                if cotangents.lse is not None:
                    delta -= span.of_queries(cotangents.lse.unsqueeze(-1), rows).masked_fill(empty, 0)
                dscores = dweights.sub_(delta).mul_(weights)

                for dbias in dbiases:
                    if dbias is not None:
                        _add_reduced(span.of_term(dbias, rows), dscores)
                if dsinks is not None:
                    sunk = (_sinks(span) - largest - log_total.masked_fill(empty, 0)).exp()
                    _add_reduced(span.of_sample(dsinks), -sunk * delta)
                dproducts = dscores.mul_(slope * call.scale)
                span.of_queries(gradients.q, rows).copy_(dproducts @ k)
                _add_reduced(span.of_keys(dk), dproducts.mT @ q)
                _add_reduced(span.of_keys(dv), dropped.mT @ dout)

    for gradient, total in zip(summed, sums, strict=True):
        if gradient is not None and total is not None:
            gradient.copy_(total)


def _spans(call: Call) -> list[Span]:
    if call.is_packed:
        samples = itertools.product(*map(range, call.shape[:-3]))
        spans = [Span(call, sample, *own) for sample, own in zip(samples, checked_spans(call), strict=True)]
    else:
        spans = [Span(call, (), slice(0, call.shape[-2]), slice(0, call.shape[-1]))]
    return [span for span in spans if span.lengths[0] > 0 and call.q.numel() > 0]


def _keys_and_values(span: Span) -> tuple[Tensor, Tensor]:
    """Keys that a key-only mask hides are zeroed with their values: a weight of 0 would not silence a NaN."""
    k, v = (span.of_keys(x).to(span.call.accumulator_dtype) for x in (span.call.k, span.call.v))
    for mask in span.call.key_masks:
        kept = span.of_term(mask, slice(1)).mT
        k, v = k.where(kept, 0), v.where(kept, 0)
    return k, v


def _sinks(span: Span) -> Tensor:
    call = span.call
    if call.sinks is None:
        return call.q.new_full((), -math.inf, dtype=call.accumulator_dtype)
    return span.of_sample(call.sinks).to(call.accumulator_dtype)


def _capped(span: Span, q: Tensor, k: Tensor) -> Tensor:
    scores, softcap = (q @ k.mT).mul_(span.call.scale), span.call.softcap
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def _scores(span: Span, rows: slice, scores: Tensor) -> Tensor:
    """Apply the biases and masks, in place."""
    call, (query, key) = span.call, span.positions(rows)
    diagonal = query + (0 if call.top_left else span.lengths[1] - span.lengths[0])
    for bias in call.biases:
        scores += span.of_term(bias, rows)
    if call.slopes is not None:
        scores -= span.of_sample(call.slopes).to(scores.dtype) * (key - diagonal).abs()
    for mask in call.key_masks:
        scores.masked_fill_(~span.of_term(mask, slice(1)), -math.inf)
    for bits in call.bits:
        scores.masked_fill_(~unpack(span.of_sample(bits)[..., rows if varies(bits, -1) else slice(1)], key), -math.inf)
    if call.left is not None:
        scores.masked_fill_(key < diagonal - call.left, -math.inf)
    if call.right is not None:
        scores.masked_fill_(key > diagonal + call.right, -math.inf)
    return scores


def _dropout_factors(span: Span, seed: Tensor, rows: slice) -> Tensor:
    call = span.call
    streams = torch.arange(math.prod(call.shape[:-2]), device=seed.device).view(*call.shape[:-2], 1, 1)
    words = random_words(seed, span.of_sample(streams), *span.positions(rows))
    return (words >> 1 >= threshold_of(call.dropout)).to(call.accumulator_dtype) / (1 - call.dropout)


def _add_reduced(total: Tensor, part: Tensor) -> None:
    total += part.sum_to_size(total.shape)
