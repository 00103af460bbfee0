"""Checked calls of the two operators, and the shapes of what they return."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pullback.runtime.plan import empty


class Softmax(NamedTuple):
    """Every bias and mask has four axes."""

    x: Tensor
    biases: Sequence[Tensor]  # dense
    compressed_biases: Sequence[Tensor]
    masks: Sequence[Tensor]
    scale: float
    causal: bool


class Matmul(NamedTuple):
    """`sparse = left @ right.mT` at the stored blocks (sdd), or a gradient of it (dsd): the field at `result_index`.

    Every mode is one of these, with its dense tensors transposed as views.
    """

    sparse: Tensor
    left: Tensor  # [B, H, M, K]
    right: Tensor  # [B, H, N, K]
    result_index: int

    @property
    def result(self) -> Tensor:
        return (self.sparse, self.left, self.right)[self.result_index]

    @property
    def is_empty(self) -> bool:
        return self.sparse.numel() == 0 or self.left.numel() == 0


SPARSE, LEFT, RIGHT = range(3)


def empty_like_compressed(x: Tensor) -> Tensor:
    return empty(x, x.shape)


def empty_product(first: Tensor, second: Tensor, shape: Sequence[int], transposed: bool) -> Tensor:
    """`shape` is without the batch, and without K unless the result is sparse. `transposed` means column-major."""
    batch, width = second.shape[0], second.shape[-1]
    if len(shape) == 3:
        return empty(first, (batch, *shape))
    order = (0, 1, 3, 2) if transposed else (0, 1, 2, 3)  # a view could not be changed in place
    return empty(first, (batch, *shape, width), order=order)
