"""Layouts to and from FlexAttention's `BlockMask` and torch's BSR tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.block_layout.checks import BLOCK_SIZES, checked_block_size

SCORES_PER_CHUNK = 2**22


def to_block_mask(blocks: Tensor, block: int, causal: bool) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    by_head, diagonal = len(blocks) > 1, blocks.shape[2] - blocks.shape[1]
    full = blocks.tril(diagonal - 1) if causal else blocks
    partial = blocks.tril(diagonal) & ~full

    # Compiled FlexAttention asks this of partial blocks, and eager FlexAttention of all.
    def keeps(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        stored = blocks[head if by_head else 0, query // block, key // block]
        return stored & (key <= query + diagonal * block) if causal else stored

    return BlockMask.from_kv_blocks(*_lists(partial), *_lists(full), BLOCK_SIZE=block, mask_mod=keeps)


def _lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns."""
    columns = blocks.byte().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None], columns.int()[None]


def is_causal_within_blocks(block_mask: Any) -> bool:
    """False if `mask_mod` hides nothing in the listed blocks. Anything else is more than a layout can say."""
    (height, width), (queries, keys) = block_mask.BLOCK_SIZE, block_mask.seq_lengths
    is_whole = is_causal = True
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    for places in partial.split(max(SCORES_PER_CHUNK // (height * width), 1)):
        sample, head, row, column = places.unbind(1)
        query = (row[:, None] * height + torch.arange(height, device=row.device)).clamp(max=queries - 1)
        key = (column[:, None] * width + torch.arange(width, device=row.device)).clamp(max=keys - 1)
        if len(places) > 0:
            of_block = torch.vmap(torch.vmap(block_mask.mask_mod, (None, None, None, 0)), (None, None, 0, None))
            kept = torch.vmap(of_block)(sample, head, query, key)
            is_whole &= bool(kept.all())
            is_causal &= bool((kept == (key[:, None] <= query[..., None] + keys - queries)).all())
    if block_mask.full_kv_num_blocks is not None:
        _, _, row, column = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices).unbind(1)
        is_causal &= bool((((column + 1) * width).clamp(max=keys) - 1 <= row * height + keys - queries).all())
    if not (is_whole or is_causal):
        raise ValueError(
            "block_mask's mask_mod must hide nothing within a block, or only what causal=True hides, but it hides "
            "other scores. Pass whole_blocks=True, and give those to attention as mask, window or causal"
        )
    return not is_whole


def _listed(counts: Tensor, columns: Tensor) -> Tensor:
    """`[blocks, 4]`: the sample, head, row and column of each."""
    counts, columns = counts[(None,) * (3 - counts.ndim)], columns[(None,) * (4 - columns.ndim)]
    is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    return torch.cat((is_listed.nonzero()[:, :3], columns[is_listed][:, None]), 1)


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
