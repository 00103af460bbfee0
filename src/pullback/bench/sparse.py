"""Block-sparse softmax and matmul workloads, and the layouts that they share with attention."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import pullback
from pullback import BlockLayout
from pullback.bench.case import OURS, Case, float_dtype, single_pass
from pullback.runtime._torch_compat import bsr_operators

Pattern = Literal["bigbird-64", "fixed-16"]
Operation = Literal["softmax", "softmax-backward", "sdd", "dsd", "dds"]


def layout_of(pattern: Pattern, length: int, heads: int = 1) -> BlockLayout:
    """The same for all heads, and causal by block at most, as torch's batched BSR needs."""
    if pattern == "fixed-16":
        return BlockLayout(BlockLayout.fixed(length, 16, window=8, heads=heads, causal=True).blocks, 16)
    return BlockLayout(BlockLayout.bigbird(length, 64).blocks.expand(heads, -1, -1), 64)


def rule_of(pattern: Pattern, length: int, device: torch.device) -> Callable[..., Tensor]:
    """For FlexAttention: in arithmetic where that is possible, because a table is slower."""
    if pattern == "fixed-16":
        return lambda b, h, query, key: (query // 128 == key // 128) | (key % 128 >= 112)
    blocks = layout_of(pattern, length).blocks[0].to(device)
    return lambda b, h, query, key: blocks[query // 64, key // 64]


@dataclass(frozen=True)
class Sparse:
    name: str
    operation: Operation
    pattern: Pattern
    shape: tuple[int, int, int, int]  # B, H, L, D

    def prepare(self, device: torch.device) -> Case:
        batch, heads, length, _ = self.shape
        layout, dtype = layout_of(self.pattern, length, heads), float_dtype(device)
        draw = functools.partial(
            torch.randn, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0)
        )
        x, other = (draw((batch, layout.count, layout.block_size, layout.block_size)) for _ in range(2))
        if self.operation == "softmax":
            return _softmax(x, layout)
        if self.operation == "softmax-backward":
            return _softmax_backward(x, other, layout)
        return _matmul(self.operation, x, draw(self.shape), draw(self.shape), layout)


def _softmax(x: Tensor, layout: BlockLayout) -> Case:
    dense = layout.to_dense(x, -math.inf)
    expected = layout.compress(dense.softmax(-1, dtype=torch.float32))
    contenders = [
        single_pass(OURS, lambda: pullback.sparse_softmax(x, layout), lambda: expected),
        single_pass("PyTorch, dense", lambda: dense.softmax(-1), lambda: expected, layout.compress),
    ]
    if x.is_cuda:
        bsr = layout.to_bsr(x)
        longest, softmax = int(layout.blocks.sum(-1).max()) * layout.block_size, bsr_operators().bsr_softmax
        contenders.append(single_pass("PyTorch, BSR", lambda: softmax(bsr, longest).values(), lambda: expected))
    return Case(contenders, traffic=2 * x.nbytes)


def _softmax_backward(x: Tensor, dy: Tensor, layout: BlockLayout) -> Case:
    """torch's BSR softmax has none."""

    def backward(softmax: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> Callable[[], Tensor]:
        y = softmax(x.requires_grad_())
        return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    dense, softmax = (layout.to_dense(x, -math.inf), layout.to_dense(dy)), functools.partial(torch.softmax, dim=-1)
    expected = layout.compress(backward(softmax, *(own.float() for own in dense))()).detach()
    contenders = [
        single_pass(OURS, backward(lambda x: pullback.sparse_softmax(x, layout), x, dy), lambda: expected),
        single_pass("PyTorch, dense", backward(softmax, *dense), lambda: expected, layout.compress),
    ]
    return Case(contenders, traffic=3 * x.nbytes)


def _matmul(mode: Literal["sdd", "dsd", "dds"], x: Tensor, q: Tensor, k: Tensor, layout: BlockLayout) -> Case:
    """`q @ k.mT`, `x @ k`, or `k.mT @ x` with `k.mT` contiguous."""
    a, b = {"sdd": (q, k.mT), "dsd": (x, k), "dds": (k.mT.contiguous(), x)}[mode]
    whole_a, whole_b = (layout.to_dense(own) if own is x else own for own in (a, b))
    read = layout.compress if mode == "sdd" else Tensor.detach
    expected = read(whole_a.float() @ whole_b.float())
    contenders = [
        single_pass(OURS, lambda: pullback.sparse_matmul(a, b, layout, mode), lambda: expected),
        single_pass("PyTorch, dense", lambda: whole_a @ whole_b, lambda: expected, read),
    ]
    if x.is_cuda:
        # It has the sparse operand on the left only, so for dds it gets both transposed beforehand.
        rows = BlockLayout(layout.blocks.mT, layout.block_size) if mode == "dds" else layout
        bsr, operators = rows.to_bsr(rows.compress(whole_b.mT) if mode == "dds" else x), bsr_operators()

        def in_bsr() -> Any:
            if mode == "sdd":
                return operators.sampled_addmm(bsr, a, b, beta=0.0, out=bsr, skip_checks=True).values()
            out = operators.bsr_dense_mm(bsr, k, skip_checks=True)
            return out.mT if mode == "dds" else out

        contenders.append(single_pass("PyTorch, BSR", in_bsr, lambda: expected))
    return Case(contenders, 2 * x.numel() * q.shape[-1], x.nbytes + 2 * q.nbytes)
