"""The softmax and its derivative as pure functions of PyTorch operators.

They change nothing in place, so `torch.func` can transform them, and they keep to the rules of `runtime/onnx.py`.
Memory is in proportion to the stored blocks.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.block_layout.compression import as_blocks, places_on
from pullback.ops.block_layout.structure import Structure, structure_of
from pullback.ops.sparse.call import Softmax
from pullback.runtime.higher_order import Piece


class Blocks(NamedTuple):
    """A layout's shape in blocks, and the place of each stored one."""

    heads: int
    rows: int
    columns: int
    block: int
    head: Tensor
    row: Tensor
    column: Tensor

    def compressed(self, term: Tensor) -> Tensor:
        """A dense bias or mask, as one that broadcasts to a compressed tensor."""
        heads, height, width = (int(size) for size in term.shape[1:])
        head, row, column = (own * int(size > 1) for own, size in zip(self[4:], (heads, height, width), strict=True))
        return as_blocks(term, min(height, self.block), min(width, self.block))[:, head, row, column]

    def over_rows(self, values: Tensor, largest: bool = False) -> Tensor:
        """Each whole row's sum, or its largest value but no less than the least finite one, for each of its blocks."""
        values = values.amax(-1) if largest else values.sum(-1)
        index = (self.head * self.rows + self.row)[:, None].expand_as(values)
        rows = values.new_zeros((values.shape[0], self.heads * self.rows, self.block))
        if largest:
            rows = (rows + torch.finfo(values.dtype).min).scatter_reduce(1, index, values, "amax")
        else:
            rows = rows.scatter_add(1, index, values)
        return rows.gather(1, index)[..., None]


def blocks_of(structure: Structure, places: Sequence[Tensor]) -> Blocks:
    return Blocks(structure.heads, structure.rows, structure.columns, structure.block, *places)


def in_float32(tensor: Tensor) -> Tensor:
    """Or wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def scores_of(call: Softmax, blocks: Blocks) -> Tensor:
    """Before the masks. They are linear in the call's tensors."""
    scores = in_float32(call.x) * call.scale
    for bias in (*call.compressed_biases, *map(blocks.compressed, call.biases)):
        scores = scores + bias.to(scores.dtype)
    return scores


def softmax(call: Softmax, blocks: Blocks) -> Tensor:
    scores = scores_of(call, blocks)
    for mask in call.masks:
        scores = scores.masked_fill(~blocks.compressed(mask), -math.inf)
    if call.causal:
        within = torch.arange(blocks.block, device=scores.device)
        ahead = blocks.column - blocks.row - (blocks.columns - blocks.rows)
        scores = scores.masked_fill(ahead[:, None, None] * blocks.block > within[:, None] - within, -math.inf)
    weights = (scores - blocks.over_rows(scores, largest=True)).exp()
    total = blocks.over_rows(weights)
    return weights / total.masked_fill(total == 0, 1)


def through_softmax(y: Tensor, values: Tensor, blocks: Blocks) -> Tensor:
    """The softmax's Jacobian is symmetric. So this gives the scores' gradient from y's, and y's tangent from theirs."""
    y, values = in_float32(y), in_float32(values)
    return (values - blocks.over_rows(y * values)) * y


# For `runtime/higher_order.py`. Of the biases, the first `dense` are not compressed. Both need y and not x, so the
# forward saves no more than for a first derivative.


def gradients(scale: float, dense: int, y: Tensor, layout: Tensor, *_: Tensor) -> Iterator[Piece]:
    """Of x and the biases."""
    blocks = blocks_of(structure_of(layout), places_on(layout, y.device))

    def scores(x: Tensor, *biases: Tensor) -> Tensor:
        return scores_of(Softmax(x, biases[:dense], biases[dense:], (), scale, False), blocks)

    yield lambda y, layout, dy, *biases: torch.func.vjp(scores, y, *biases)[1](through_softmax(y, dy, blocks))


def tangent(scale: float, dense: int, y: Tensor, layout: Tensor, *_: Tensor) -> Iterator[Piece]:
    """From those of x and the biases."""
    blocks = blocks_of(structure_of(layout), places_on(layout, y.device))

    def piece(y: Tensor, layout: Tensor, x: Tensor, *biases: Tensor) -> tuple[Tensor]:
        scores = scores_of(Softmax(x, biases[:dense], biases[dense:], (), scale, False), blocks)
        return (through_softmax(y, scores, blocks).to(y.dtype),)

    yield piece
