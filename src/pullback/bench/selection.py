"""Attention under blocks that are chosen anew for each step. All that a contender builds from the lists is timed."""

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pullback
from pullback.bench.case import OURS, TOLERANCE, Case, Contender, check_close
from pullback.bench.conv import draw

BLOCK, SELECTIONS = 64, 3
REFERENCE_ELEMENTS = 2**26

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of q, k, v and the lists


@dataclass(frozen=True)
class Selected:
    name: str
    shape: tuple[int, int, int, int]  # B, H, L, D
    top_k: int
    kv_heads: int | None = None  # if given, each token chooses for a group, causally; else each block, for one head
    with_first: bool = False  # every list has block 0
    with_others: bool = True  # the peers, and our dense step

    @property
    def by_token(self) -> bool:
        return self.kv_heads is not None

    def lists(self, device: torch.device) -> Tensor:
        """Ascending, and then -1. A token keeps its own block."""
        batch, heads, length, _ = self.shape
        blocks = torch.arange(length // BLOCK, device=device)
        own = blocks.repeat_interleave(BLOCK)[:, None]

        def of_head() -> Tensor:
            scores = torch.rand(length if self.by_token else len(blocks), len(blocks), device=device)
            scores[:, 0] += self.with_first
            if self.by_token:
                scores = (scores + 2 * (blocks == own)).masked_fill(blocks > own, -1)
            values, chosen = scores.topk(self.top_k)
            chosen = chosen.masked_fill(values < 0, len(blocks)).sort().values
            return chosen.masked_fill(chosen == len(blocks), -1).int()

        return torch.stack([torch.stack([of_head() for _ in range(self.kv_heads or heads)]) for _ in range(batch)])

    def prepare(self, device: torch.device) -> Case:
        torch.manual_seed(0)
        batch, heads, length, size = self.shape
        counts = heads, self.kv_heads or heads, self.kv_heads or heads, heads
        if self.by_token:  # as language models lay them out
            *qkv, dout = (draw(device, (batch, length, count, size)).transpose(1, 2) for count in counts)
        else:
            *qkv, dout = (draw(device, (batch, count, length, size)) for count in counts)
        q, k, v = (own.requires_grad_() for own in qkv)
        selections = [self.lists(device) for _ in range(SELECTIONS)]
        expected = _expected(qkv, dout, selections[0], self.by_token)

        def contender(name: str, attend: Attend, is_sparse: bool = True) -> Contender:
            turns = itertools.cycle(selections)

            def step(lists: Tensor) -> list[Tensor]:
                out = attend(q, k, v, lists)
                return [out, *torch.autograd.grad(out, qkv, dout)]

            def check() -> None:
                if is_sparse:  # the dense kernels have workloads of their own
                    check_close(("out", "dq", "dk", "dv"), step(selections[0]), expected, TOLERANCE[q.dtype])

            is_peer = is_sparse and name != OURS
            return Contender(name, lambda: attend(q, k, v, next(turns)), lambda: step(next(turns)), check, is_peer)

        contenders = [contender(OURS, self._ours)]
        if self.with_others:
            dense = contender(f"{OURS}, dense", lambda *own: pullback.attention(*own[:3], causal=self.by_token), False)
            contenders += [dense, *itertools.starmap(contender, self._peers())]
        scores = int((selections[0] >= 0).sum()) * BLOCK * (heads // k.shape[1] if self.by_token else BLOCK)
        return Case(contenders, 14 * size * scores, 3 * sum(own.nbytes for own in (*qkv, dout)))

    def _ours(self, q: Tensor, k: Tensor, v: Tensor, lists: Tensor) -> Tensor:
        options: dict[str, Any] = {"key_blocks": k.shape[2] // BLOCK, "by_token": self.by_token}
        layout = pullback.BlockLayout.from_indices(lists, BLOCK, **options)
        return pullback.attention(q, k, v, layout=layout, causal=self.by_token)

    def _peers(self) -> Iterator[tuple[str, Attend]]:
        if self.by_token:
            with contextlib.suppress(ImportError):
                yield "fla-core", functools.partial(_fla, importlib.import_module("fla.ops.nsa").parallel_nsa)
            return
        yield "FlexAttention", torch.compile(_flex, mode="max-autotune-no-cudagraphs", dynamic=False)
        with contextlib.suppress(ImportError):
            kernel = importlib.import_module("fastvideo_kernel.block_sparse_attn").block_sparse_attn_triton
            yield "FastVideo", functools.partial(_fastvideo, kernel)


def _counts(lists: Tensor) -> Tensor:
    return (lists >= 0).sum(-1, dtype=torch.int32)


def _flex(q: Tensor, k: Tensor, v: Tensor, lists: Tensor) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    counts, full = _counts(lists), F.pad(lists, (0, k.shape[2] // BLOCK - lists.shape[-1]))
    blocks = BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(full), counts, full, BLOCK)
    return flex_attention(q, k, v, block_mask=blocks)


def _fastvideo(kernel: Any, q: Tensor, k: Tensor, v: Tensor, lists: Tensor) -> Any:
    return kernel(q, k, v, lists, _counts(lists), lists.new_full((k.shape[2] // BLOCK,), BLOCK))[0]


def _fla(parallel_nsa: Any, *tensors: Tensor) -> Any:
    q, k, v, lists = (own.transpose(1, 2) for own in tensors)
    return parallel_nsa(q, k, v, block_indices=lists, block_counts=_counts(lists), block_size=BLOCK).transpose(1, 2)


def _expected(qkv: Sequence[Tensor], dout: Tensor, lists: Tensor, by_token: bool) -> list[Tensor]:
    """The formula in fp32 on the gathered keys, a few lists at a time."""
    results = [torch.zeros_like(own, dtype=torch.float32) for own in (dout, *qkv)]
    batch, kv_heads, count, top_k = lists.shape
    size, step = dout.shape[-1], max(REFERENCE_ELEMENTS // (top_k * BLOCK * dout.shape[-1]), 1)

    def by_list(rows: Tensor, sample: int, head: int) -> Tensor:
        """`[lists, the rows that share each, D]`"""
        own: Tensor = rows[sample].unflatten(0, (kv_heads, -1))[head]
        return own.transpose(0, 1) if by_token else own.view(count, BLOCK, size)

    for sample, head, start in itertools.product(range(batch), range(kv_heads), range(0, count, step)):
        part = slice(start, start + step)
        keys = (lists[sample, head, part, :, None] * BLOCK + torch.arange(BLOCK, device=lists.device)).flatten(1)
        tokens = torch.arange(count, device=lists.device)[part, None]
        hidden, keys = (keys < 0) | ((keys > tokens) & by_token), keys.clamp(min=0)
        gathered = by_list(qkv[0], sample, head)[part], qkv[1][sample, head, keys], qkv[2][sample, head, keys]
        q, k, v = (own.detach().float().requires_grad_() for own in gathered)
        out = (q @ k.mT / math.sqrt(size)).masked_fill(hidden[:, None], -math.inf).softmax(-1) @ v
        dq, *by_key = torch.autograd.grad(out, (q, k, v), by_list(dout, sample, head)[part].float())
        for total, own in zip(results[:2], (out.detach(), dq), strict=True):
            by_list(total, sample, head)[part] = own
        for total, own in zip(results[2:], by_key, strict=True):
            total[sample, head].index_add_(0, keys.flatten(), own.flatten(0, 1))
    return results
