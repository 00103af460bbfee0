"""Checks of a layout's arguments, and of the tensors that must fit a layout."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from pullback.ops.block_layout.structure import Array
from pullback.runtime.checks import as_integer, check_tensor

BLOCK_SIZES = (16, 32, 64, 128)
MAX_LENGTH = 2**26  # an entry of a schedule holds a position and eight bits
MAX_BLOCKS = 2**31  # kernels number them in 32 bits


class Blocked(Protocol):
    """What these checks read of a `BlockLayout`."""

    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def block_size(self) -> int: ...
    @property
    def count(self) -> int: ...


def checked_block_size(block_size: int, name: str = "block_size") -> int:
    if (block := as_integer(name, block_size)) not in BLOCK_SIZES:
        raise ValueError(f"{name} must be 16, 32, 64 or 128, but got {block}")
    return block


def counted(name: str, value: int, least: int = 1) -> int:
    if (value := as_integer(name, value)) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}")
    return value


def check_extent(name: str, shape: Sequence[int], block: int) -> None:
    """`shape` is in blocks."""
    if max(shape[-2:]) * block > MAX_LENGTH:
        raise ValueError(f"{name} must span at most {MAX_LENGTH} elements, but got {list(shape)} of size {block}")
    if math.prod(shape) > MAX_BLOCKS:
        raise ValueError(f"{name} must give at most {MAX_BLOCKS} blocks, stored or not, but got {list(shape)}")


def checked_blocks(blocks: Any, block: int, name: str = "blocks") -> Array:
    """As bools, with three axes."""
    if isinstance(blocks, Tensor):
        check_tensor(name, blocks)
        if blocks.is_meta:
            raise ValueError(f"{name} must hold values, but is on the meta device")
        if blocks.ndim > 1:  # before it is copied
            check_extent(name, blocks.shape, block)
        blocks = blocks.detach().cpu()
        blocks = (blocks.float() if blocks.is_floating_point() else blocks).numpy()
    try:
        array = np.asarray(blocks)
    except ValueError:
        raise ValueError(f"{name} must be [H, rows, columns], but its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a tensor, array or list of 0 and 1, but got {type(blocks).__name__}")
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(f"{name} must be [H, rows, columns], none of them 0, but got shape {list(array.shape)}")
    check_extent(name, array.shape, block)
    kept: Array = array.astype(bool, copy=False)
    if array.dtype != bool and (others := array[array != kept]).size > 0:
        raise ValueError(f"{name} must hold only 0 and 1, but got {others[0]}")
    return kept.reshape(-1, *array.shape[-2:])


def describe(layout: Blocked) -> str:
    (heads, rows, columns), block = layout.shape, layout.block_size
    blocks = [heads, rows // block, columns // block]
    return f"the layout of shape {[heads, rows, columns]} ({blocks} blocks of {block})"


def check_compressed(name: str, x: Tensor, layout: Blocked) -> None:
    check_tensor(name, x)
    block = layout.block_size
    if x.ndim != 4 or tuple(x.shape[1:]) != (layout.count, block, block):
        raise ValueError(
            f"{name} must be compressed, [B, {layout.count}, {block}, {block}], to fit {describe(layout)}, "
            f"but got {list(x.shape)}"
        )


def check_dense(name: str, x: Tensor, layout: Blocked, sizes: tuple[int | str, ...], why: str = "") -> None:
    """Of the last two `sizes`, one that is a name may be anything."""
    check_tensor(name, x)
    expected = (layout.shape[0], *sizes)
    if x.ndim != 4 or any(not isinstance(own, str) and size != own for size, own in zip(x.shape[1:], expected)):  # noqa: B905
        raise ValueError(
            f"{name} must be [B, {expected[0]}, {expected[1]}, {expected[2]}] to fit {describe(layout)}{why}, "
            f"but got {list(x.shape)}"
        )
