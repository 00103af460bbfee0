"""`pullback.select_blocks` and `select_blocks_varlen`."""

from typing import Any

import torch
from torch import Tensor

from pullback.ops.block_layout.checks import MAX_LENGTH, checked_block_size, counted
from pullback.ops.block_layout.selection import BlockSelection, checked_selection
from pullback.ops.block_layout.top_blocks import Rule, top_blocks, top_blocks_of_packed
from pullback.runtime.checks import as_flag, check_device, checked_alike, surely
from pullback.runtime.ops import define_operator, uncaptured_with_cpu_tensors, untracked
from pullback.runtime.sizes import ceil_div
from pullback.runtime.softmax_checks import check_bool, check_cu_seqlens


def select_blocks(
    q: Tensor,
    k: Tensor,
    block_size: int,
    top_k: int,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    by_token: bool = False,
    local: int = 1,
    first: int = 1,
) -> BlockSelection:
    """For each key head and block of queries, the `top_k` key blocks whose mean key best matches the mean query.

    Args:
        q: `[..., H, Lq, D]`. The heads that share a key head are averaged.
        k: `[..., Hkv, Lk, D]`
        mask: Attention's key mask, which broadcasts to `[..., Hkv, 1, Lk]`. Hidden keys take no part in the choice.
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
    _check_heads(q, k, -3)
    rule = _checked_rule(block_size, top_k, causal, by_token, local, first)
    arguments = q.detach(), k.detach(), None if mask is None else _checked_mask(mask, k)
    indices = untracked(_batched, *arguments, *rule) if torch.compiler.is_compiling() else top_blocks(*arguments, rule)
    return _as_selection(indices, k.shape[-2], rule)


def select_blocks_varlen(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_size: int,
    top_k: int,
    *,
    causal: bool = False,
    by_token: bool = False,
    local: int = 1,
    first: int = 1,
) -> BlockSelection:
    """`select_blocks` within each of B sequences. The first six arguments are as `attention_varlen` takes them.

    Returns:
        A `layout` for that call. Its `indices` are `[B, Hkv, blocks in max_seqlen_q or max_seqlen_q, top_k]`.
    """
    q, k = checked_alike("qk", q, k)
    if q.ndim != 3 or k.ndim != 3 or k.shape[-1] != q.shape[-1]:
        raise ValueError(f"q and k must be [total, H, D] and [total, Hkv, D], but got {[*q.shape]}, {[*k.shape]}")
    _check_heads(q, k, -2)
    check_cu_seqlens(cu_seqlens_q, cu_seqlens_k, q.device)
    longest = counted("max_seqlen_q", max_seqlen_q, least=0), counted("max_seqlen_k", max_seqlen_k)
    if any(surely(own > MAX_LENGTH) for own in longest):
        raise ValueError(f"max_seqlen_q and max_seqlen_k must be at most {MAX_LENGTH}, but got {list(longest)}")
    rule = _checked_rule(block_size, top_k, causal, by_token, local, first)
    straddles = not rule.by_token and cu_seqlens_q is not cu_seqlens_k
    rule.check_room(", since a block of queries may lie across two unless both cu_seqlens are one tensor" * straddles)
    arguments = q.detach(), k.detach(), cu_seqlens_q, cu_seqlens_k, *longest
    is_compiling = torch.compiler.is_compiling()
    indices = untracked(_packed, *arguments, *rule) if is_compiling else top_blocks_of_packed(*arguments, rule)
    return _as_selection(indices, longest[1], rule)


def _check_heads(q: Tensor, k: Tensor, axis: int) -> None:
    if 0 in k.shape[-3:]:
        raise ValueError(f"k must have a head, a key and a feature to choose by, but has shape {list(k.shape)}")
    if q.shape[axis] % k.shape[axis] != 0:
        raise ValueError(f"q's heads must be a multiple of k's, but q has {q.shape[axis]} and k has {k.shape[axis]}")


def _checked_rule(block_size: int, top_k: int, causal: bool, by_token: bool, local: int, first: int) -> Rule:
    flags = as_flag("causal", causal), as_flag("by_token", by_token)
    always = counted("local", local, least=0), counted("first", first, least=0)
    rule = Rule(checked_block_size(block_size), counted("top_k", top_k), *flags, *always)
    if rule.causal and rule.local == 0:
        raise ValueError("local must be at least 1 with causal, for later keys are in the mean of a query's own block")
    return rule


def _checked_mask(mask: Tensor, k: Tensor) -> Tensor:
    check_bool("mask", mask)
    check_device("mask", mask.device, "k's", k.device)
    shape = [*k.shape[:-2], 1, k.shape[-2]]
    if mask.ndim > k.ndim or any(size != shape[axis] and size != 1 for axis, size in enumerate(mask.shape, -mask.ndim)):
        raise ValueError(f"mask must hide keys alone, and broadcast to {shape}, but got {list(mask.shape)}")
    return mask.expand(shape).squeeze(-2)


def _as_selection(indices: Tensor, keys: int, rule: Rule) -> BlockSelection:
    key_blocks = ceil_div(keys, rule.block)
    return checked_selection(BlockSelection(indices, rule.block, key_blocks, None, rule.by_token, rule.causal))


def _operator(name: str, arguments: str, compute: Any, shape_of: Any) -> Any:
    """For compilers, which would guard on every length. `shape_of` gives the leading axes, and the queries."""
    fields = len(Rule._fields)

    def run(*given: Any) -> Any:
        return compute(*given[:-fields], Rule(*given[-fields:])).contiguous()

    def fake(*given: Any) -> Any:
        (*batch, queries), rule = shape_of(*given[:-fields]), Rule(*given[-fields:])
        return given[0].new_empty((*batch, ceil_div(queries, rule.rows), rule.top_k), dtype=torch.int32)

    schema = f"({arguments}, int block, SymInt top_k, bool causal, bool by_token, int local, int first) -> Tensor"
    return define_operator(name, schema, run, fake)


_batched = _operator(
    "top_blocks", "Tensor q, Tensor k, Tensor? mask", top_blocks, lambda q, k, mask: (*k.shape[:-2], q.shape[-2])
)
_packed = _operator(
    "top_blocks_of_packed",
    "Tensor q, Tensor k, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k",
    top_blocks_of_packed,
    lambda q, k, bounds, _, longest, __: (bounds.shape[0] - 1, k.shape[1], longest),
)
uncaptured_with_cpu_tensors(_packed)
