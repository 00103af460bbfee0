"""Attention in PyTorch operators: the specification, and the path for CPUs and for float64.

It works through the queries in chunks, and the backward computes each chunk's probabilities again, so memory does
not grow with Lq * Lk. Every tensor here is viewed as `[..., Hkv, group, rows, columns]`.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pullback.ops.attention.call import Call, Causal, Cotangents, Gradients, Outputs, split_heads, varies
from pullback.runtime.random import random_words, threshold_of

SCORES_PER_CHUNK = 2**22


def forward(call: Call, outputs: Outputs) -> None:
    out, statistics = (split_heads(x, call) for x in outputs)
    k, v = _keys_and_values(call)
    with torch.autocast(call.q.device.type, enabled=False):
        for rows in _chunks(call):
            scores = _scores(call, _rows_of(call.q, rows, call).to(k.dtype), k, rows)
            largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
            weights = scores.sub_(largest).exp_()
            total = weights.sum(-1, keepdim=True)
            if call.seed is not None:
                weights *= _dropout_factors(call, call.seed, rows)
            out[..., rows, :] = weights @ v / total.masked_fill(total == 0, 1)
            statistics[..., rows] = torch.cat((largest, total.log()), -1).mT


def backward(call: Call, outputs: Outputs, cotangents: Cotangents, gradients: Gradients) -> None:
    k, v = _keys_and_values(call)
    statistics = split_heads(outputs.statistics, call)
    dq = split_heads(gradients.q, call)
    summed = [split_heads(x, call) for x in (gradients.k, gradients.v, *gradients.biases) if x is not None]
    sums = [torch.zeros_like(x, dtype=k.dtype) for x in summed]
    dk, dv, *dbiases = sums

    with torch.autocast(call.q.device.type, enabled=False):
        for rows in _chunks(call):
            q, dout = (_rows_of(x, rows, call).to(k.dtype) for x in (call.q, cotangents.out))
            largest, log_total = statistics[..., rows].mT.split(1, -1)
            empty = log_total == -math.inf
            weights = _scores(call, q, k, rows).sub_(largest).sub_(log_total.masked_fill(empty, 0)).exp_()
            dweights, dropped = dout @ v.mT, weights
            if call.seed is not None:
                factors = _dropout_factors(call, call.seed, rows)
                dweights, dropped = dweights * factors, weights * factors
            delta = (weights * dweights).sum(-1, keepdim=True)
            if cotangents.lse is not None:
                delta -= _rows_of(cotangents.lse.unsqueeze(-1), rows, call).masked_fill(empty, 0)
            dscores = dweights.sub_(delta).mul_(weights)

            dq[..., rows, :] = dscores @ k * call.scale
            _add_reduced(dk, dscores.mT @ q * call.scale)
            _add_reduced(dv, dropped.mT @ dout)
            for dbias in dbiases:
                _add_reduced(dbias[..., rows, :] if dbias.shape[-2] > 1 else dbias, dscores)

    for gradient, total in zip(summed, sums, strict=True):
        gradient.copy_(total)


def _chunks(call: Call) -> Iterator[slice]:
    queries = call.q.shape[-2]
    step = max(1, SCORES_PER_CHUNK // (math.prod(call.q.shape[:-2]) * call.k.shape[-2]))
    return (slice(start, min(start + step, queries)) for start in range(0, queries, step))


def _rows_of(tensor: Tensor, rows: slice, call: Call) -> Tensor:
    tensor = split_heads(tensor, call)
    return tensor[..., rows, :] if varies(tensor, -2) else tensor[..., : rows.stop - rows.start, :]


def _keys_and_values(call: Call) -> tuple[Tensor, Tensor]:
    """Keys that a key-only mask hides are zeroed with their values: a weight of 0 would not silence a NaN."""
    k, v = (split_heads(x, call).to(call.accumulator_dtype) for x in (call.k, call.v))
    for mask in call.masks:
        if not varies(mask, -2):
            kept = split_heads(mask, call)[..., :1, :].mT
            k, v = k.where(kept, 0), v.where(kept, 0)
    return k, v


def _scores(call: Call, q: Tensor, k: Tensor, rows: slice) -> Tensor:
    scores = (q @ k.mT).mul_(call.scale)
    for bias in call.biases:
        scores += _rows_of(bias, rows, call)
    for mask in call.masks:
        scores.masked_fill_(~_rows_of(mask, rows, call), -math.inf)
    if call.causal:
        query, key = _positions(call, rows)
        diagonal = call.k.shape[-2] - call.q.shape[-2] if call.causal == Causal.BOTTOM_RIGHT else 0
        scores.masked_fill_(key > query + diagonal, -math.inf)
    return scores


def _positions(call: Call, rows: slice) -> tuple[Tensor, Tensor]:
    device = call.q.device
    return torch.arange(rows.start, rows.stop, device=device)[:, None], torch.arange(call.k.shape[-2], device=device)


def _dropout_factors(call: Call, seed: Tensor, rows: slice) -> Tensor:
    batch = call.q.shape[:-2]
    streams = torch.arange(math.prod(batch), device=seed.device).view(*batch, 1, 1)
    words = random_words(seed, split_heads(streams, call), *_positions(call, rows))
    return (words >> 1 >= threshold_of(call.dropout)).to(call.accumulator_dtype) / (1 - call.dropout)


def _add_reduced(total: Tensor, part: Tensor) -> None:
    total += part.sum_to_size(total.shape)
