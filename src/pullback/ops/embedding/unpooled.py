"""What `EmbeddingBag` builds on a lookup without pooling, where the ids of a bag get gradients of their own."""

import math

import torch
from torch import Tensor


def by_frequency(rows: Tensor, ids: Tensor) -> Tensor:
    """The same rows, whose gradient is divided by how often each id occurs."""
    ids = ids.contiguous()
    ordered = ids.sort().values
    counts = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    return rows.detach() + (rows - rows.detach()) * counts[:, None].reciprocal().to(rows.dtype)


def pooled(rows: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: str, padding: int) -> Tensor:
    """The lookup has reported any bad offsets, and they lead nowhere out of bounds here."""
    count, positions = offsets.shape[0] - 1, torch.arange(ids.shape[0], device=ids.device)
    bags = torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1
    bags = bags.masked_fill((bags < 0) | (ids == padding), count)  # a spare bag takes what is in none
    if mode == "max" and ids.shape[0] > 0:
        return _maxima(rows, bags, positions, count)
    terms = rows.to(torch.promote_types(rows.dtype, torch.float32))
    terms = terms if weights is None else terms * weights[:, None].to(terms.dtype)
    sums = terms.new_zeros((count + 1, rows.shape[1])).index_add(0, bags, terms)
    if mode == "mean":
        sums = sums / bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags)).clamp(min=1)[:, None]
    return sums[:count].to(rows.dtype)


def _maxima(rows: Tensor, bags: Tensor, positions: Tensor, count: int) -> Tensor:
    """As in torch, the first of equal values gets the whole gradient, and an empty bag gives zeros."""
    values, targets, none = rows.detach(), bags[:, None].expand_as(rows), rows.shape[0]
    largest = values.new_full((count + 1, rows.shape[1]), -math.inf).scatter_reduce(0, targets, values, "amax")
    candidates = positions.int()[:, None].where((values == largest[bags]) | values.isnan(), none)
    firsts = torch.full_like(largest, none, dtype=torch.int32).scatter_reduce(0, targets, candidates, "amin")[:count]
    return rows.gather(0, firsts.clamp(max=none - 1).long()).masked_fill(firsts == none, 0)
