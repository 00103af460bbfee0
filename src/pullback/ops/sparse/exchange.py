"""Layouts to and from FlexAttention's `BlockMask` and torch's BSR tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.sparse.arguments import BLOCK_SIZES, checked_block_size


def to_block_mask(blocks: Tensor, block: int) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    counts = blocks.sum(-1, dtype=torch.int32)[None]
    columns = blocks.byte().argsort(dim=-1, descending=True, stable=True).int()[None]
    by_head = len(blocks) > 1

    # Compiled FlexAttention reads the lists, and eager FlexAttention this alone.
    def keeps(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return blocks[head if by_head else 0, query // block, key // block]

    none = torch.zeros_like(counts), torch.zeros_like(columns)
    return BlockMask.from_kv_blocks(*none, counts, columns, BLOCK_SIZE=block, mask_mod=keeps)


def from_block_mask(block_mask: Any) -> tuple[Tensor, int]:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, but got {type(block_mask).__name__}")
    height, width = block_mask.BLOCK_SIZE
    block, blocks = min(height, width, 128), block_mask.to_dense().bool().cpu()
    if height % block or width % block or block not in BLOCK_SIZES:
        raise ValueError(f"block_mask's BLOCK_SIZE must be 16, 32, 64 or multiples of 128, but got {(height, width)}")
    blocks = blocks.repeat_interleave(height // block, -2).repeat_interleave(width // block, -1)
    rows, columns = (-(-length // block) for length in block_mask.seq_lengths)
    blocks = F.pad(blocks, (0, columns - blocks.shape[-1], 0, rows - blocks.shape[-2]))
    return _same_for_all("block_mask", blocks[(None,) * (4 - blocks.ndim)]), block


def to_bsr(x: Tensor, blocks: Tensor, stack_heads: bool) -> Tensor:
    counts = blocks.sum((1, 2)).tolist()
    if not stack_heads and len(set(counts)) > 1:
        raise ValueError(
            f"torch's BSR needs equally many blocks in each head, but the layout has {counts}. Pass stack_heads=True"
        )
    blocks = blocks.flatten(0, 1) if stack_heads else blocks
    batch, block, each = (len(x), *blocks.shape[:-2]), x.shape[-1], sum(counts) if stack_heads else counts[0]
    starts, columns = F.pad(blocks.sum(-1).cumsum(-1), (1, 0)), blocks.nonzero()[:, -1].view(*batch[1:], each)
    starts, columns = (own.to(x.device).expand(*batch, -1).contiguous() for own in (starts, columns))
    shape = (*batch, blocks.shape[-2] * block, blocks.shape[-1] * block)
    values = x.reshape(*batch, each, block, block).contiguous()
    with torch.sparse.check_sparse_tensor_invariants(enable=False):  # as an argument, it still warns
        return torch.sparse_bsr_tensor(starts, columns, values, shape, device=x.device)


def from_bsr(bsr: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(bsr, Tensor) or bsr.layout != torch.sparse_bsr:
        kind = bsr.layout if isinstance(bsr, Tensor) else type(bsr).__name__
        raise TypeError(f"bsr must be a torch.sparse_bsr tensor, but got {kind}")
    values = bsr.values()
    if bsr.ndim > 4 or bsr.dense_dim() > 0 or values.shape[-2] != values.shape[-1]:
        raise ValueError(
            f"bsr must be [B, H, M, N] or fewer axes, in square blocks, but got shape {list(bsr.shape)} with values "
            f"of shape {list(values.shape)}"
        )
    (batch, heads, rows, columns), (each, _, block) = (1, 1, *bsr.shape)[-4:], values.shape[-3:]
    checked_block_size(block, "bsr's block size")
    counts, column = bsr.crow_indices().cpu().diff().flatten(), bsr.col_indices().cpu().flatten()
    row = torch.repeat_interleave(counts)
    if not bool(((row.diff() > 0) | (column.diff() > 0)).all()):
        raise ValueError("bsr's columns must ascend within each row")
    blocks = counts.new_zeros((len(counts), columns // block), dtype=torch.bool)
    blocks[row, column] = True
    blocks = blocks.view(batch, heads, rows // block, columns // block)
    return _same_for_all("bsr", blocks), values.reshape(batch, heads * each, block, block)


def _same_for_all(name: str, blocks: Tensor) -> Tensor:
    if len(blocks) == 0:
        raise ValueError(f"{name} must have a sample to take the pattern from, but its batch is empty")
    if not bool((blocks == blocks[0]).all()):
        raise ValueError(f"{name} must have one pattern for all the samples of its batch")
    return blocks[0]
