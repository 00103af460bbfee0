"""A tensor with its strides in elements, for kernels that are told how wide a vector it allows.

Triton itself learns only whether 16 divides a number, and so would load rows of 14 or 56 one element at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.runtime.plan import is_aligned


class Strided(NamedTuple):
    base: Tensor
    strides: tuple[int, ...]


def strided(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, tuple(tensor.stride()))


def widest_vector(axis: int, most: int, *tensors: Tensor) -> int:
    """In elements. It divides the size of `axis` and every other stride. `most` is a power of two."""
    for tensor in tensors:
        numbers = [tensor.shape[axis], *(stride for other, stride in enumerate(tensor.stride()) if other != axis)]
        most = most if tensor.stride(axis) == 1 and is_aligned(tensor) else 1
        while any(own % most != 0 for own in numbers):
            most //= 2
    return most


@triton.jit
def divisible(number: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    """Tells the compiler that `BY` divides the number, as the host has found."""
    return number // BY * BY
