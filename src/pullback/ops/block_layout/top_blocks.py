"""`pullback.select_blocks`: the key blocks whose mean key scores highest, as in MoBA and VSA."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.block_layout.checks import checked_block_size, counted
from pullback.ops.block_layout.selection import UNUSED, BlockSelection, checked_selection
from pullback.runtime.checks import as_flag, checked_alike, surely
from pullback.runtime.sizes import ceil_div

SCORES_PER_CHUNK = 2**24


def select_blocks(
    q: Tensor,
    k: Tensor,
    block_size: int,
    top_k: int,
    *,
    causal: bool = False,
    by_token: bool = False,
    local: int = 1,
    first: int = 1,
) -> BlockSelection:
    """For each key head and block of queries, the `top_k` key blocks whose mean key best matches the mean query.

    Args:
        q: `[..., H, Lq, D]`. The heads that share a key head are averaged.
        k: `[..., Hkv, Lk, D]`
        causal: The result implies attention's `causal=True`, and no choice depends on a later token. So a block of
            queries chooses by its first query alone.
        by_token: Each query chooses for itself.
        local: Always keep the queries' own block, and `local - 1` on each side of it; if causal, before it.
        first: Always keep this many blocks from the start.

    Returns:
        A `layout` for attention. Its `indices` are `[..., Hkv, query blocks or Lq, top_k]`, and carry no gradient.
    """
    q, k = checked_alike("qk", q, k)
    if min(q.ndim, k.ndim) < 3 or (k.shape[:-3], k.shape[-1]) != (q.shape[:-3], q.shape[-1]):
        raise ValueError(f"q and k must be [..., H, Lq, D] and [..., Hkv, Lk, D], but got {[*q.shape]}, {[*k.shape]}")
    if 0 in k.shape[-3:]:
        raise ValueError(f"k must have a head, a key and a feature to choose by, but has shape {list(k.shape)}")
    if q.shape[-3] % k.shape[-3] != 0:
        raise ValueError(f"q's heads must be a multiple of k's, but q has {q.shape[-3]} and k has {k.shape[-3]}")
    block, causal, by_token = checked_block_size(block_size), as_flag("causal", causal), as_flag("by_token", by_token)
    local, first, top_k = counted("local", local, least=0), counted("first", first, least=0), counted("top_k", top_k)
    if causal and local == 0:
        raise ValueError("local must be at least 1 with causal, for later keys are in the mean of a query's own block")
    rows, (queries, keys) = 1 if by_token else block, (q.shape[-2], k.shape[-2])
    straddles = bool((offset := (keys - queries) % block) != 0 and offset + min(rows, queries) > block)
    neighbours = (local - 1) * (1 if causal else 2)
    if top_k < (kept := first + (1 + straddles + neighbours if local else 0)):
        remark = f", since {queries} queries at the end of {keys} keys lie across two key blocks" * straddles
        raise ValueError(f"top_k must be at least the {kept} blocks that local and first keep{remark}, but got {top_k}")

    q = q.detach()[..., ::rows, :] if causal or by_token else _means(q.detach(), block)
    q, k = q.unflatten(-3, (k.shape[-3], -1)).mean(-3, dtype=torch.float32), _means(k.detach(), block)
    # The key blocks that each row's first and last query are aligned with.
    starts = torch.arange(q.shape[-2], device=q.device)[:, None] * rows + (keys - queries)
    own = starts // block, (starts + (rows - 1)).clamp(max=keys - 1) // block

    step = max(SCORES_PER_CHUNK // max(math.prod(k.shape[:-1]), 1), 1)
    with torch.autocast("cuda" if q.is_meta else q.device.type, enabled=False):
        chunks = zip(q.split(step, -2), own[0].split(step), own[1].split(step), strict=True)
        indices = [_best(part @ k.mT, low, high, top_k, causal, local, first) for part, low, high in chunks]
    return checked_selection(BlockSelection(torch.cat(indices, -2), block, k.shape[-2], None, by_token, causal))


def _means(x: Tensor, block: int) -> Tensor:
    """Of each block of rows, in float32. The last may be short."""
    length = x.shape[-2]
    whole = x if surely(length % block == 0) else F.pad(x, (0, 0, 0, -length % block))
    sums: Tensor = whole.unflatten(-2, (ceil_div(length, block), block)).sum(-2, dtype=torch.float32)
    return sums / (length - torch.arange(0, length, block, device=x.device)).clamp(max=block)[:, None]


def _best(scores: Tensor, low: Tensor, high: Tensor, top_k: int, causal: bool, local: int, first: int) -> Tensor:
    blocks = torch.arange(scores.shape[-1], device=scores.device)
    distance = torch.maximum(low - blocks, blocks - high).clamp(min=0)
    scores = scores.nan_to_num().masked_fill((distance < local) | (blocks < first), math.inf)
    scores = scores.masked_fill(blocks > high, -math.inf) if causal else scores
    # Among equal scores, `topk` would choose by how many keys there are.
    ranked = scores.sort(descending=True, stable=True)
    values, indices = (own.narrow(-1, 0, min(top_k, scores.shape[-1])) for own in ranked)
    return F.pad(indices.int().masked_fill(values == -math.inf, UNUSED), (0, top_k - indices.shape[-1]), value=UNUSED)
