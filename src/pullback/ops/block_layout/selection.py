"""Key blocks that a model chooses on the device, anew for each sample, layer and step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pullback.ops.block_layout.checks import MAX_LENGTH, checked_block_size, counted
from pullback.runtime.checks import as_flag, check_device, check_index_dtype, check_tensor, surely

UNUSED = -1
MAX_INDICES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class BlockSelection:
    """What `BlockLayout.from_indices` and `select_blocks` return. Attention reads its tensors in each call."""

    indices: Tensor
    block_size: int
    key_blocks: int
    counts: Tensor | None = None
    by_token: bool = False
    causal: bool = False

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        tensors = (self.indices,) if self.counts is None else (self.indices, self.counts)
        return (self.block_size, self.key_blocks, self.by_token, self.causal), tensors


def checked_selection(given: BlockSelection) -> BlockSelection:
    """All that can be known without the queries, and without reading the device."""
    indices, counts, block = given.indices, given.counts, checked_block_size(given.block_size)
    check_tensor("indices", indices)
    check_index_dtype("indices", indices.dtype)
    if indices.ndim < 2 or indices.shape[-1] < 1:
        raise ValueError(f"indices must be [..., heads, query blocks, k] with k above 0, but got {list(indices.shape)}")
    if surely(indices.numel() > MAX_INDICES):
        raise ValueError(f"indices must have at most {MAX_INDICES} entries, but got {list(indices.shape)}")
    by_token, key_blocks = as_flag("by_token", given.by_token), counted("key_blocks", given.key_blocks, least=0)
    if surely(key_blocks * block > MAX_LENGTH) or surely(indices.shape[-2] * (1 if by_token else block) > MAX_LENGTH):
        raise ValueError(
            f"indices and key_blocks must span at most {MAX_LENGTH} queries and keys, but got {list(indices.shape)} "
            f"and {key_blocks}, for blocks of {block}"
        )
    if counts is not None:
        check_tensor("counts", counts)
        check_index_dtype("counts", counts.dtype)
        check_device("counts", counts.device, "indices'", indices.device)
        if counts.shape != indices.shape[:-1]:
            raise ValueError(f"counts must be {list(indices.shape[:-1])}, as indices is, but got {list(counts.shape)}")
    return BlockSelection(indices, block, key_blocks, counts, by_token, as_flag("causal", given.causal))


def as_lists(indices: Tensor, counts: Tensor | None, key_blocks: int) -> Tensor:
    """As backends take them: int32, ascending and without repeats.

    After the blocks, a list has `key_blocks` if any of its indices or its count was out of range, and then
    `key_blocks + 1` in each place that is left.
    """
    length, unused = indices.shape[-1], key_blocks + 1
    lists = indices.masked_fill((indices < 0) | (indices > key_blocks), key_blocks).int()
    lists = lists.masked_fill(indices == UNUSED, unused)
    if counts is not None:
        lists = lists.masked_fill(torch.arange(length, device=indices.device) >= counts[..., None], unused)
        lists = lists.masked_fill(((counts < 0) | (counts > length))[..., None], key_blocks)
    lists = lists.sort().values
    repeats = torch.nn.functional.pad(lists[..., 1:] == lists[..., :-1], (1, 0))
    return lists.masked_fill(repeats, unused).sort().values.contiguous()


def as_blocks(lists: Tensor, key_blocks: int) -> Tensor:
    """Whether each list has each key block."""
    kept = lists.new_zeros((*lists.shape[:-1], key_blocks + 2), dtype=torch.bool)
    return kept.scatter(-1, lists.long(), True)[..., :key_blocks]


def error_of(place: int, length: int, rows: int, key_blocks: int) -> str:
    """`place` counts the entries of all the lists."""
    matrix, row = divmod(place // length, rows)
    return (
        f"indices must be {UNUSED} to {key_blocks - 1}, and any counts 0 to {length}, but the list at "
        f"indices.reshape(-1, {rows}, {length})[{matrix}, {row}] is not"
    )


def check_lists(lists: Tensor, key_blocks: int) -> None:
    """For lists on a GPU, this waits."""
    if len(places := (lists.flatten() == key_blocks).nonzero()):
        raise ValueError(error_of(int(places[0]), lists.shape[-1], lists.shape[-2], key_blocks))
