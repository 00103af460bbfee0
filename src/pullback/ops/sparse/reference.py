"""Block-sparse softmax and matmul in PyTorch operators: the specification, and the path for CPUs and for float64.

Memory is in proportion to the stored blocks.
"""

import torch
from torch import Tensor

from pullback.ops.block_layout.structure import Structure, places_of
from pullback.ops.sparse import formulas
from pullback.ops.sparse.call import LEFT, SPARSE, Matmul, Softmax
from pullback.ops.sparse.formulas import blocks_of, in_float32

ELEMENTS_PER_CHUNK = 2**22


def softmax(call: Softmax, y: Tensor, structure: Structure) -> None:
    y.copy_(formulas.softmax(call, blocks_of(structure, structure.tables(y.device, places_of))))


def softmax_backward(
    y: Tensor, dy: Tensor, dx: Tensor, scale: float, has_biases: bool, structure: Structure
) -> Tensor | None:
    """Returns the scores' gradient, if biases need it."""
    dscores = formulas.through_softmax(y, dy, blocks_of(structure, structure.tables(y.device, places_of)))
    dx.copy_(dscores * scale)
    return dscores if has_biases else None


def matmul(call: Matmul, structure: Structure) -> None:
    block, (head, row, column) = structure.block, structure.tables(call.sparse.device, places_of)
    batch, width = len(call.left), call.left.shape[-1]
    left, right = (dense.unflatten(2, (-1, block)) for dense in (call.left, call.right))
    step = max(1, ELEMENTS_PER_CHUNK // (batch * block * max(block, width)))
    chunks = [slice(start, start + step) for start in range(0, structure.count, step)]
    with torch.autocast(call.sparse.device.type, enabled=False):
        if call.result_index == SPARSE:
            for own in chunks:
                first, second = in_float32(left[:, head[own], row[own]]), in_float32(right[:, head[own], column[own]])
                call.sparse[:, own] = first @ second.mT
            return
        out, stationary, given, streamed = (
            (left, row, right, column) if call.result_index == LEFT else (right, column, left, row)
        )
        sparse = call.sparse if call.result_index == LEFT else call.sparse.mT
        total = out.new_zeros(out.shape, dtype=torch.promote_types(out.dtype, torch.float32))
        for own in chunks:
            partials = in_float32(sparse[:, own]) @ in_float32(given[:, head[own], streamed[own]])
            total.flatten(1, 2).index_add_(1, head[own] * out.shape[2] + stationary[own], partials)
        out.copy_(total)
