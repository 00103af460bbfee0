"""Block-sparse softmax and matmul in PyTorch operators: the specification, and the path for CPUs and for float64.

Memory is in proportion to the stored blocks.
"""

import math

import torch
from torch import Tensor

from pullback.ops.block_layout.compression import as_blocks
from pullback.ops.block_layout.structure import Structure, places_of
from pullback.ops.sparse.call import LEFT, SPARSE, Matmul, Softmax

ELEMENTS_PER_CHUNK = 2**22


def softmax(call: Softmax, y: Tensor, structure: Structure) -> None:
    block, (head, row, column) = structure.block, structure.tables(y.device, places_of)

    def compressed(term: Tensor) -> Tensor:
        whole = term.expand(-1, structure.heads, structure.rows * block, structure.columns * block)
        return as_blocks(whole, block, block)[:, head, row, column]

    scores = _widened(call.x) * call.scale
    for bias in (*call.compressed_biases, *map(compressed, call.biases)):
        scores += bias
    for mask in call.masks:
        scores.masked_fill_(~compressed(mask), -math.inf)
    if call.causal:
        within, ahead = torch.arange(block, device=y.device), column - row - (structure.columns - structure.rows)
        scores.masked_fill_(ahead[:, None, None] * block > within[:, None] - within, -math.inf)
    largest = _over_rows(scores.amax(-1), structure, "amax").clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(largest).exp_()
    total = _over_rows(weights.sum(-1), structure, "sum")
    y.copy_(weights.div_(total.masked_fill_(total == 0, 1)))


def softmax_backward(
    y: Tensor, dy: Tensor, dx: Tensor, scale: float, has_biases: bool, structure: Structure
) -> Tensor | None:
    """Returns the scores' gradient, if biases need it."""
    y, dy = _widened(y), _widened(dy)
    dscores = (dy - _over_rows((y * dy).sum(-1), structure, "sum")).mul_(y)
    dx.copy_(dscores * scale)
    return dscores if has_biases else None


def _over_rows(values: Tensor, structure: Structure, reduction: str) -> Tensor:
    """Reduce a value for each row of each block over the whole row, and give it back to each block."""
    head, row, _ = structure.tables(values.device, places_of)
    index = (head * structure.rows + row)[:, None].expand_as(values)
    rows = values.new_zeros((len(values), structure.heads * structure.rows, structure.block))
    return rows.scatter_reduce_(1, index, values, reduction, include_self=False).gather(1, index)[..., None]


def matmul(call: Matmul, structure: Structure) -> None:
    block, (head, row, column) = structure.block, structure.tables(call.sparse.device, places_of)
    batch, width = len(call.left), call.left.shape[-1]
    left, right = (dense.unflatten(2, (-1, block)) for dense in (call.left, call.right))
    step = max(1, ELEMENTS_PER_CHUNK // (batch * block * max(block, width)))
    chunks = [slice(start, start + step) for start in range(0, structure.count, step)]
    with torch.autocast(call.sparse.device.type, enabled=False):
        if call.result_index == SPARSE:
            for own in chunks:
                first, second = _widened(left[:, head[own], row[own]]), _widened(right[:, head[own], column[own]])
                call.sparse[:, own] = first @ second.mT
            return
        out, stationary, given, streamed = (
            (left, row, right, column) if call.result_index == LEFT else (right, column, left, row)
        )
        sparse = call.sparse if call.result_index == LEFT else call.sparse.mT
        total = out.new_zeros(out.shape, dtype=torch.promote_types(out.dtype, torch.float32))
        for own in chunks:
            partials = _widened(sparse[:, own]) @ _widened(given[:, head[own], streamed[own]])
            total.flatten(1, 2).index_add_(1, head[own] * out.shape[2] + stationary[own], partials)
        out.copy_(total)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
