"""The launchers, under the names that `reference.py` has. Importing this needs Triton.

A launcher's script may outlive a layout, and so holds its structure weakly.
"""

import weakref

import torch
from torch import Tensor

from pullback.ops.sparse import matmul
from pullback.ops.sparse import softmax as passes
from pullback.ops.sparse.call import Product, Softmax
from pullback.ops.sparse.structure import Structure

__all__ = ["multiply", "softmax", "softmax_backward"]


def softmax(call: Softmax, y: Tensor, structure: Structure) -> None:
    passes.forward(call, y, weakref.ref(structure))


def softmax_backward(
    y: Tensor, dy: Tensor, dx: Tensor, scale: float, has_biases: bool, structure: Structure
) -> Tensor | None:
    dscores = y.new_empty(y.shape, dtype=torch.float32) if has_biases else None
    passes.backward(y, dy, dx, dscores, scale, weakref.ref(structure))
    return dscores


def multiply(call: Product, structure: Structure) -> None:
    matmul.multiply(call, weakref.ref(structure))
