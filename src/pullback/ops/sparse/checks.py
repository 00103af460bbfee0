"""Dense operands, biases and masks, checked against a layout."""

from collections.abc import Sequence

from torch import Tensor

from pullback.ops.block_layout.checks import check_dense, describe
from pullback.ops.block_layout.layout import BlockLayout
from pullback.runtime.checks import check_tensor, surely


def dense_operand(
    name: str, dense: Tensor, layout: BlockLayout, length: int, width: int | str, transposed: bool, mode: str
) -> Tensor:
    """A dense operand as `[B, H, length, width]`."""
    check_dense(name, dense, layout, (width, length) if transposed else (length, width), f" in mode {mode}")
    return dense.mT if transposed else dense


def broadcasts(term: Tensor, shape: Sequence[int]) -> bool:
    return term.ndim <= 4 and all(
        surely(term.shape[axis] == 1) or term.shape[axis] == shape[axis] for axis in range(-term.ndim, 0)
    )


def with_four_axes(term: Tensor) -> Tensor:
    return term[(None,) * (4 - term.ndim)]


def dense_term(name: str, term: Tensor, x: Tensor, layout: BlockLayout, otherwise: str = "") -> Tensor:
    check_tensor(name, term)
    shape = [x.shape[0], *layout.shape]
    if not broadcasts(term, shape):
        raise ValueError(
            f"{name} must broadcast to {shape} to fit {describe(layout)}{otherwise}, but got {list(term.shape)}"
        )
    return with_four_axes(term)
