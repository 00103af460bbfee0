"""Masks as the kernels read them: one bit for each score, and a summary of each square *cell* of scores.

    bits[..., key // CELL, query]  has bit `key % CELL` set where the mask keeps
    cells[..., query // CELL, key // CELL]  has KEEPS set if it keeps any score, and HIDES if it hides any

An axis along which the mask broadcasts keeps size 1 in both. `masks_kernel.py` makes the same in Triton.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pullback.ops.attention.call import varies
from pullback.runtime.device import launching_on, runs_kernels
from pullback.runtime.operators import define_operator
from pullback.runtime.sizes import ceil_div

CELL = 32
KEEPS, HIDES = 1, 2
SCORES_PER_CHUNK = 2**22


@dataclass(frozen=True, repr=False)
class PreparedMask:
    """What `pullback.prepare_mask` returns. Only `shape` and `device` are public."""

    shape: tuple[int, ...]
    _tensors: tuple[Tensor, ...]  # the bits and the cells; or, if it is the same for all queries, a copy of the mask

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def __repr__(self) -> str:
        return f"PreparedMask(shape={list(self.shape)}, device='{self.device}')"


def unexpanded(mask: Tensor) -> Tensor:
    """With two axes at least, and size 1 wherever it was expanded."""
    mask = mask[(None,) * (2 - mask.ndim)]
    return mask[tuple([slice(None if varies(mask, axis) else 1) for axis in range(-mask.ndim, 0)])]


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    bits, cells = torch.ops.pullback.pack_mask.default(unexpanded(mask))
    return bits, cells


def unpack(bits: Tensor, keys: Tensor) -> Tensor:
    """The mask again, as `[..., queries, keys]`."""
    words = bits.mT if bits.shape[-2] == 1 else bits.mT[..., keys // CELL]
    return words & 1 << (keys % CELL).int() != 0


def _empty(mask: Tensor) -> tuple[Tensor, Tensor]:
    *batch, queries, keys = mask.shape
    rows, columns = ceil_div(queries, CELL), ceil_div(keys, CELL)
    bits = mask.new_empty((*batch, columns, queries), dtype=torch.int32)
    return bits, mask.new_empty((*batch, rows, columns), dtype=torch.int8)


def _pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    bits, cells = _empty(mask)
    if mask.numel() > 0 and runs_kernels(mask.device, mask.dtype):
        from pullback.ops.attention import masks_kernel

        with launching_on(mask.device):
            masks_kernel.pack(mask, bits, cells)
    elif mask.numel() > 0:
        _pack_in_pytorch(mask, bits, cells)
    return bits, cells


def _pack_in_pytorch(mask: Tensor, bits: Tensor, cells: Tensor) -> None:
    mask = mask.expand(*mask.shape[:-1], CELL) if mask.shape[-1] == 1 else mask
    *batch, queries, keys = mask.shape
    values = 1 << torch.arange(CELL, dtype=torch.int32, device=mask.device)
    step = max(1, SCORES_PER_CHUNK // (math.prod(batch) * keys * CELL))
    for row in range(0, ceil_div(queries, CELL), step):
        rows = slice(row * CELL, (row + step) * CELL)
        part = mask[..., rows, :]
        kept, hidden = (
            F.pad(x, (0, -keys % CELL, 0, -part.shape[-2] % CELL)).unflatten(-1, (-1, CELL)) for x in (part, ~part)
        )
        bits[..., rows] = (kept * values).sum(-1, dtype=torch.int32).mT[..., : part.shape[-2]]
        keeps, hides = (x.any(-1).unflatten(-2, (-1, CELL)).any(-2) for x in (kept, hidden))
        cells[..., row : row + step, :] = keeps * KEEPS + hides * HIDES


define_operator("pack_mask", "(Tensor mask) -> (Tensor, Tensor)", _pack, _empty)
