"""The key blocks whose mean key scores highest, as in MoBA and VSA, for a batch or for packed sequences."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.block_layout.selection import UNUSED
from pullback.runtime.sizes import ceil_div

SCORES_PER_CHUNK = 2**24
PADDED_PER_CHUNK = 2**26  # elements of packed sequences


class Rule(NamedTuple):
    block: int
    top_k: int
    causal: bool
    by_token: bool
    local: int
    first: int

    @property
    def rows(self) -> int:
        """The queries that share a list."""
        return 1 if self.by_token else self.block

    def check_room(self, why_straddling: str = "") -> None:
        neighbours = (self.local - 1) * (1 if self.causal else 2)
        if self.top_k < (kept := self.first + (1 + bool(why_straddling) + neighbours if self.local else 0)):
            raise ValueError(
                f"top_k must be at least the {kept} blocks that local and first keep{why_straddling}, "
                f"but got {self.top_k}"
            )


def top_blocks(q: Tensor, k: Tensor, mask: Tensor | None, rule: Rule) -> Tensor:
    """`mask` is `[..., Hkv, Lk]`."""
    queries, keys, kept_queries = q.shape[-2], k.shape[-2], None
    offset = (keys - queries) % rule.block
    straddles = offset != 0 and offset + min(rule.rows, queries) > rule.block
    rule.check_room(f", since {queries} queries at the end of {keys} keys lie across two key blocks" * straddles)
    if mask is not None and queries == keys:
        # A block with none kept still chooses, for in cross-attention its queries are real.
        kept_queries = mask | (_counts(mask, rule.block) == 0).repeat_interleave(rule.block, -1)[..., :keys]
    return _lists(q, k, kept_queries, mask, keys - queries, rule)


def top_blocks_of_packed(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, rule: Rule
) -> Tensor:
    """A few sequences at a time are padded to a batch. Malformed bounds are left to attention."""
    heads, size = k.shape[1:]
    q = q.unflatten(1, (heads, -1)).mean(2, dtype=torch.float32)
    q, k = (F.pad(own, (0, 0, 0, 0, 0, 1)) for own in (q, k))
    bounds = torch.stack((cu_seqlens_q.long(), cu_seqlens_k.long())).to(q.device, non_blocking=True)
    step = max(PADDED_PER_CHUNK // (max(max_seqlen_q, max_seqlen_k) * heads * size), 1)
    parts = []
    for starts, lengths in zip(bounds[:, :-1].split(step, 1), bounds.diff().split(step, 1), strict=True):
        queries, kept_queries = _padded(q, starts[0], lengths[0], max_seqlen_q)
        keys, kept_keys = _padded(k, starts[1], lengths[1], max_seqlen_k)
        parts.append(_lists(queries, keys, kept_queries, kept_keys, (lengths[1] - lengths[0])[:, None, None], rule))
    return torch.cat(parts)


def _padded(x: Tensor, starts: Tensor, lengths: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """`[sequences, heads, longest, D]`, and which rows are theirs. `x` ends in a spare row, so it is never empty."""
    positions = torch.arange(longest, device=x.device)
    rows = x[(starts[:, None] + positions).clamp(0, len(x) - 1)].transpose(1, 2)
    return rows, (positions < lengths[:, None])[:, None]


def _lists(
    q: Tensor, k: Tensor, kept_queries: Tensor | None, kept_keys: Tensor | None, diagonal: Tensor | int, rule: Rule
) -> Tensor:
    """Query 0 is aligned with key `diagonal`."""
    q = q.unflatten(-3, (k.shape[-3], -1))
    if rule.causal or rule.by_token:
        q = q[..., :: rule.rows, :]
    else:
        q = _means(q, rule.block, None if kept_queries is None else kept_queries.unsqueeze(-2))
    q, means = q.mean(-3, dtype=torch.float32), _means(k, rule.block, kept_keys)

    # The keys that each list's first and last query are aligned with.
    starts = torch.arange(q.shape[-2], device=q.device) * rule.rows + diagonal
    ends, filled = (starts + (rule.rows - 1)).clamp(max=k.shape[-2] - 1), None
    if kept_keys is not None:
        latest = torch.arange(k.shape[-2], device=k.device).where(kept_keys, -1).cummax(-1).values
        ends = ends.minimum(latest.gather(-1, ends.clamp(min=0).expand(*latest.shape[:-1], -1)))
        starts, filled = starts.minimum(ends), _counts(kept_keys, rule.block).unsqueeze(-2) > 0

    step = max(SCORES_PER_CHUNK // max(math.prod(means.shape[:-1]), 1), 1)
    chunks = (own.split(step, -2) for own in (q, starts[..., None] // rule.block, ends[..., None] // rule.block))
    with torch.autocast("cuda" if q.is_meta else q.device.type, enabled=False):
        lists = [_best(part @ means.mT, low, high, filled, rule) for part, low, high in zip(*chunks, strict=True)]
    return torch.cat(lists, -2)


def _sums(x: Tensor, block: int) -> Tensor:
    """Of each block of rows, in float32. The last may be short."""
    length = x.shape[-2]
    whole = F.pad(x, (0, 0, 0, -length % block)) if length % block else x
    sums: Tensor = whole.unflatten(-2, (ceil_div(length, block), block)).sum(-2, dtype=torch.float32)
    return sums


def _counts(kept: Tensor, block: int) -> Tensor:
    return _sums(kept[..., None], block)[..., 0]


def _means(x: Tensor, block: int, kept: Tensor | None) -> Tensor:
    if kept is not None:
        return _sums(x.where(kept[..., None], 0), block) / _counts(kept, block).clamp(min=1)[..., None]
    length = x.shape[-2]
    return _sums(x, block) / (length - torch.arange(0, length, block, device=x.device)).clamp(max=block)[:, None]


def _best(scores: Tensor, low: Tensor, high: Tensor, filled: Tensor | None, rule: Rule) -> Tensor:
    """A list's own blocks are `low` to `high`. Only `filled` ones have a key that is kept."""
    blocks = torch.arange(scores.shape[-1], device=scores.device)
    distance = torch.maximum(low - blocks, blocks - high).clamp(min=0)
    is_first = blocks < rule.first if filled is None else filled.cumsum(-1) <= rule.first
    scores = scores.nan_to_num().masked_fill((distance < rule.local) | is_first, math.inf)
    scores = scores.masked_fill(blocks > high, -math.inf) if rule.causal else scores
    scores = scores if filled is None else scores.where(filled, -math.inf)
    # Among equal scores, `topk` would choose by how many keys there are.
    values, indices = (own[..., : rule.top_k] for own in scores.sort(descending=True, stable=True))
    chosen = indices.int().masked_fill(values == -math.inf, UNUSED)
    return F.pad(chosen, (0, rule.top_k - chosen.shape[-1]), value=UNUSED)
