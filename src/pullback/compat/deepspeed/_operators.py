"""`Softmax` and `MatMul`."""

from typing import Literal

import torch
from torch import Tensor

from pullback.compat.deepspeed._terms import Scores, biases_and_masks
from pullback.ops.block_layout.checks import check_compressed, checked_block_size, checked_blocks
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.sparse.api import sparse_matmul, sparse_softmax
from pullback.runtime.checks import check_tensor


class _OverLayout:
    def __init__(self, layout: Tensor, block: int, bench: bool) -> None:
        self.layout, self.block, self.bench = layout, checked_block_size(block, "block"), bench
        blocks = checked_blocks(layout, self.block, "layout")
        self._layout = BlockLayout(blocks, self.block)
        self.spdims, self.num_blocks = torch.Size(blocks.shape), self._layout.count


class Softmax(_OverLayout):
    """The softmax over each row's stored entries. `layout` is 0 and 1, `[H, M / block, N / block]`."""

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        super().__init__(layout, block, bench)

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        """Of `scale * x + rpe`, into a new tensor.

        Args:
            x: `[B, num_blocks, block, block]`
            rpe: Dense, `[B, H, M, N]`. It gets its gradient.
            key_padding_mask: `[B, N]`
            attn_mask: `[M, N]`
            key_padding_mask_mode: "add" adds the mask; "mul" hides the entries where it is zero.
            attn_mask_mode: The same.
        """
        check_compressed("x", x, self._layout)
        scores = Scores((x.shape[0], *self._layout.shape), x, "x")
        biases, masks = biases_and_masks(
            scores, rpe, key_padding_mask, attn_mask, key_padding_mask_mode, attn_mask_mode
        )
        return sparse_softmax(x, self._layout, scale=scale, bias=biases, mask=masks)


class MatMul(_OverLayout):
    """`a @ b`. The letters of `mode` say whether the result, `a` and `b` are sparse or dense."""

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: Literal["sdd", "dsd", "dds"],
        trans_a: bool = False,
        trans_b: bool = False,
        bench: bool = False,
    ) -> None:
        if mode not in ("sdd", "dsd", "dds"):
            raise NotImplementedError(f"mode must be 'sdd', 'dsd' or 'dds', but got {mode!r}")
        super().__init__(layout, block, bench)
        self.mode, self.trans_a, self.trans_b = mode, trans_a, trans_b

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """Operands of fewer than four axes gain leading ones. The result loses those that both gained."""
        operands = _with_four_axes("a", a), _with_four_axes("b", b)
        product = sparse_matmul(
            *operands, self._layout, self.mode, trans_a=bool(self.trans_a), trans_b=bool(self.trans_b)
        )
        for _ in range(4 - max(a.ndim, b.ndim)):
            product = product.squeeze(0)
        return product


def _with_four_axes(name: str, operand: Tensor) -> Tensor:
    check_tensor(name, operand)
    if not 2 <= operand.ndim <= 4:
        raise ValueError(f"{name} must have two to four axes, but got shape {list(operand.shape)}")
    return operand if operand.ndim == 4 else operand[(None,) * (4 - operand.ndim)]
