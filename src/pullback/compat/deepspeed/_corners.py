"""The top-left corners of a module's `master_layout`, kept until its contents change."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pullback.compat.deepspeed._operators import MatMul, Softmax
from pullback.ops.block_layout.checks import checked_blocks
from pullback.ops.block_layout.layout import BlockLayout
from pullback.ops.block_layout.structure import Array

MAX_LENGTHS = 64
# Before each forward, DDP overwrites every buffer with rank 0's. Later releases of torch do not count that as a write.
DDP_COUNTS_AS_A_WRITE = (
    torch.__version__ < "2.16"
    and "_unsafe_preserve_version_counter" not in DistributedDataParallel._sync_buffers.__code__.co_names
)


class Corners:
    """It holds the master's contents on the host, so that a new length does not wait for the GPU either."""

    def __init__(self) -> None:
        self.layouts: dict[int, BlockLayout] = {}  # by length, the most recently used last
        self._operators: dict[int, tuple[MatMul, MatMul, Softmax]] = {}
        self._blocks: Array = np.zeros((0, 0, 0), dtype=bool)
        self._block = 0
        self._identity: object = None
        self._version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has another buffer, so it starts afresh."""
        return Corners, ()

    def follow(self, master: Tensor, block: int, length: int) -> None:
        """Read `master` if it may have changed."""
        writes = master._version - self._version
        is_written = writes > 0 and writes != _writes_by_ddp()
        if self._identity != _identity_of(master, block) or is_written or self._differs_on_host(master, length):
            self.read(master, block)
        self._version = master._version

    def _differs_on_host(self, master: Tensor, length: int) -> bool:
        """Nothing counts a write through NumPy, and here looking waits for no GPU."""
        side = length // self._block
        return master.is_cpu and bool((master[..., :side, :side].bool().numpy() != self._corner(length)).any())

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
        self._identity, self._version = _identity_of(master, block), master._version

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
            products = MatMul(blocks, block, "sdd", trans_b=True), MatMul(blocks, block, "dsd")
            self._operators[length] = *products, Softmax(blocks, block)
        return self._operators[length]

    def blocks(self, length: int) -> Tensor:
        return torch.from_numpy(self._corner(length).astype(np.int64))

    def _corner(self, length: int) -> Array:
        return self._blocks[:, : length // self._block, : length // self._block]

    def _build(self, length: int) -> BlockLayout:
        corner = self._corner(length)
        # Heads that are all alike share their look-up tables.
        return BlockLayout(corner[:1] if (corner == corner[0]).all() else corner, self._block)


def _identity_of(master: Tensor, block: int) -> object:
    """`.to()` and assigning to `.data` change it; writes change the version instead."""
    return id(master), weakref.ref(master.untyped_storage()), block


def _writes_by_ddp() -> int:
    """In this step. Reading the buffer after each of them would wait for the GPU in every forward."""
    wrapper = DistributedDataParallel._get_active_ddp_module() if DDP_COUNTS_AS_A_WRITE else None
    return int(wrapper is not None and wrapper.will_sync_module_buffers())
