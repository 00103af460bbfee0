"""The block layout for each sequence length, cut from a module's `master_layout` and kept until that changes."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pullback.compat.deepspeed._operators import MatMul, Softmax
from pullback.ops.block_layout.checks import checked_blocks
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.block_layout.structure import Array
from pullback.runtime._torch_compat import version_of, writes_by_ddp
from pullback.runtime.pickles import pickled_as

MAX_LENGTHS = 64


@pickled_as("pullback.compat.deepspeed._corners.Corners")
class LayoutCache:
    """It keeps a host copy of the master layout, so that not even a new length waits for the GPU."""

    def __init__(self) -> None:
        self.layouts: dict[int, BlockLayout] = {}  # by length, the most recently used last
        self._operators: dict[int, tuple[MatMul, MatMul, Softmax]] = {}
        self._blocks: Array = np.zeros((0, 0, 0), dtype=bool)
        self._block = 0
        self._identity: object = None
        self._version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has another buffer, so it starts afresh."""
        return LayoutCache, ()

    def refresh(self, master: Tensor, block: int, length: int) -> None:
        """Read `master` if it may have changed."""
        writes = version_of(master) - self._version
        # DDP broadcasts every buffer before each forward. To read it after that would be a host wait in every step.
        is_written = writes > 0 and writes != writes_by_ddp()
        if self._identity != _identity_of(master, block) or is_written or self._differs_on_host(master, length):
            self.read(master, block)
        self._version = version_of(master)

    def _differs_on_host(self, master: Tensor, length: int) -> bool:
        """A write through NumPy leaves the version as it was, and on the CPU comparing costs no wait."""
        side = length // self._block
        return master.is_cpu and bool((master[..., :side, :side].bool().numpy() != self._top_left(length)).any())

    def read(self, master: Tensor, block: int) -> None:
        blocks = checked_blocks(master, block, "master_layout")
        if block != self._block or not np.array_equal(blocks, self._blocks):
            self._blocks, self._block, self._operators = blocks.copy(), block, {}
            # Built now, since a compiled forward cannot build them.
            self.layouts = {
                length: self._build(length)
                for length in self.layouts
                if length % block == 0 and length <= min(blocks.shape[1:]) * block
            }
        self._identity, self._version = _identity_of(master, block), version_of(master)

    def layout(self, length: int) -> BlockLayout:
        kept = self.layouts.pop(length, None)
        layout = self.layouts[length] = self._build(length) if kept is None else kept
        if len(self.layouts) > MAX_LENGTHS:
            del self.layouts[next(iter(self.layouts))]
        return layout

    def operators(self, length: int) -> tuple[MatMul, MatMul, Softmax]:
        if length not in self._operators:
            if len(self._operators) >= MAX_LENGTHS:
                del self._operators[next(iter(self._operators))]
            blocks, block = self.blocks(length), self._block
            matmuls = MatMul(blocks, block, "sdd", trans_b=True), MatMul(blocks, block, "dsd")
            self._operators[length] = *matmuls, Softmax(blocks, block)
        return self._operators[length]

    def blocks(self, length: int) -> Tensor:
        return torch.from_numpy(self._top_left(length).astype(np.int64))

    def _top_left(self, length: int) -> Array:
        return self._blocks[:, : length // self._block, : length // self._block]

    def _build(self, length: int) -> BlockLayout:
        return build_layout(self._blocks, self._block, length)


def build_layout(master: Array, block: int, length: int) -> BlockLayout:
    blocks = master[:, : length // block, : length // block]
    # Heads that are all alike share their look-up tables.
    return BlockLayout(blocks[:1] if (blocks == blocks[0]).all() else blocks, block)


def _identity_of(master: Tensor, block: int) -> object:
    """`.to()` and assigning to `.data` change it; writes change the version instead."""
    return id(master), weakref.ref(master.untyped_storage()), block
