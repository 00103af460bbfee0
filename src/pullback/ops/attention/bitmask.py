"""Dense masks as the kernels read them: one bit for each score, and a block mask over squares of 32 by 32 scores.

    mask_bits[..., key // 32, query]          has bit `key % 32` set where the mask keeps
    block_mask[..., query // 32, key // 32]   has KEEPS set if it keeps any score, and HIDES if it hides any

An axis along which the mask broadcasts keeps size 1 in both. Neither depends on a kernel's tiles, so `prepare_mask` can
make them ahead.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pullback.runtime.pickles import pickled_as
from pullback.runtime.plan import empty
from pullback.runtime.sizes import ceil_div

MASK_BLOCK = 32
KEEPS, HIDES = 1, 2


@pickled_as("pullback.ops.attention.masks.PreparedMask")
@dataclass(frozen=True, repr=False)
class PreparedMask:
    """What `pullback.prepare_mask` returns. Only `shape` and `device` are public."""

    shape: tuple[int, ...]
    _tensors: tuple[Tensor, ...]  # the bits and the block mask; or a copy of a mask that all queries share

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def _plan_key(self) -> tuple[object, tuple[Tensor, ...]]:
        return self.shape, self._tensors

    def __repr__(self) -> str:
        return f"PreparedMask(shape={list(self.shape)}, device='{self.device}')"


def unexpanded(mask: Tensor) -> Tensor:
    """With two axes at least, and size 1 wherever it was expanded."""
    mask = mask[(None,) * (2 - mask.ndim)] if mask.ndim < 2 else mask
    expanded = [mask.shape[axis] > 1 and mask.stride(axis) == 0 for axis in range(mask.ndim)]
    return mask[tuple([slice(1 if own else None) for own in expanded])] if any(expanded) else mask


def unpack(bits: Tensor, keys: Tensor) -> Tensor:
    """The mask again, as `[..., queries, keys]`."""
    words = bits.mT if bits.shape[-2] == 1 else bits.mT[..., keys // MASK_BLOCK]
    return words & 1 << (keys % MASK_BLOCK).int() != 0


def empty_packed(mask: Tensor) -> tuple[Tensor, Tensor]:
    *batch, queries, keys = mask.shape
    rows, columns = ceil_div(queries, MASK_BLOCK), ceil_div(keys, MASK_BLOCK)
    return empty(mask, (*batch, columns, queries), torch.int32), empty(mask, (*batch, rows, columns), torch.int8)
