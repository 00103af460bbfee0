"""Softmax over the stored entries of each row, forward and backward.

    y = softmax(scale * x + bias)      dscores = y * (dy - sum(y * dy))      dx = scale * dscores

A block row's blocks lie together in memory. A program owns as many of its rows as it can hold whole, so every element
is read once. The kernels have a branch for each power of two of blocks in a row, which gives all programs about the
same work. A row too long for any branch is read twice, a tile at a time.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import HIDDEN, LOWEST, exp_below
from pullback.device_lib.matrices import Matrices, matrices_of, start_of_row, unravel
from pullback.ops.block_layout.structure import Structure
from pullback.ops.sparse.call import Softmax
from pullback.ops.sparse.triton.heuristics import softmax_tiles
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty

LEAST_RUN = 64  # elements that lie together in memory, in any tile


class Shares(NamedTuple):
    records: Any  # a `Share` for each program of a sample
    columns: Any  # of each stored block
    shapes: tuple[tuple[int, int, bool], ...]  # each branch's blocks and rows, and whether it loops


class Share(NamedTuple):
    branch: tl.tensor
    first: tl.tensor  # of the blocks in its row
    count: tl.tensor
    head: tl.tensor
    row: tl.tensor
    sample: tl.tensor


class Terms(NamedTuple):
    biases: tuple[Matrices, ...]
    compressed_biases: tuple[Matrices, ...]
    masks: tuple[Matrices, ...]
    columns: Any
    scale: float
    diagonal: int | None
    block: tl.constexpr


def deal_rows(structure: Structure, elements: int) -> Shares:
    block, places = structure.block, structure.places
    flat_rows, first, count = np.unique(places.head * structure.rows + places.row, True, return_counts=True)
    widest = elements // max(block, LEAST_RUN)
    held = np.minimum(1 << np.ceil(np.log2(count)).astype(int), 2 * widest)
    shapes, records = [], []
    for branch, blocks in enumerate(np.unique(held)[::-1].tolist()):
        rows = min(elements // (min(blocks, widest) * block), block)
        shapes.append((min(blocks, widest), rows, blocks > widest))
        own = np.flatnonzero(held == blocks)[:, None]
        head, row = np.divmod(flat_rows[own], structure.rows)
        fields = np.broadcast_arrays(branch, first[own], count[own], head, row * block + np.arange(0, block, rows))
        records.append(np.stack(fields, -1).reshape(-1, len(fields)))
    return Shares(np.concatenate(records).astype(np.int32), places.column.astype(np.int32), tuple(shapes))


@triton.jit
def _own_share(records: tl.tensor, batch: tl.tensor) -> Share:
    """The samples take turns, so that the longest rows of all start first, and a shared bias stays in L2."""
    digits, number = unravel(tl.program_id(0), (batch,))
    at = records + 5 * number.to(tl.int64)
    return Share(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), digits[0])


@triton.jit
def _compressed(x: Matrices, share: Share, blocks: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Pointers to `[blocks, rows, columns]`, and which of them the row has."""
    corners = start_of_row(x, (share.sample, share.first + blocks), share.row % BLOCK) + tl.zeros_like(blocks)
    rows, columns = tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, BLOCK).to(tl.int64)[None, :]
    steps = rows * (x.row // x.itemsize) + columns * x.column
    return corners[:, None, None] + steps[None, :, :], (blocks < share.count)[:, None, None]


@triton.jit
def _load(x: Matrices, share: Share, blocks: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    pointers, inside = _compressed(x, share, blocks, ROWS, BLOCK)
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def _store(x: Matrices, share: Share, blocks: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _compressed(x, share, blocks, tile.shape[1], tile.shape[2])
    tl.store(pointers, tile, inside)


@triton.jit
def _load_dense(term: Matrices, share: Share, columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, ROWS).to(tl.int64)[None, :, None] * (term.row // term.itemsize)
    corner = start_of_row(term, (share.sample, share.head), share.row)
    return tl.load(corner + rows + columns.to(tl.int64) * term.column)


@triton.jit
def _by_row(tile: tl.tensor) -> tl.tensor:
    """One reduction over both axes starts within each thread."""
    return tile.permute(1, 0, 2).reshape(tile.shape[1], tile.shape[0] * tile.shape[2])


@triton.jit
def _scores(x: Matrices, terms: Terms, share: Share, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    scores, inside = _load(x, share, blocks, ROWS, terms.block) * terms.scale, blocks < share.count
    first_columns = tl.load(terms.columns + share.first + blocks, inside, other=0) * terms.block
    columns, kept = first_columns[:, None, None] + tl.arange(0, terms.block)[None, None, :], inside[:, None, None]
    for n in tl.static_range(len(terms.compressed_biases)):
        scores += _load(terms.compressed_biases[n], share, blocks, ROWS, terms.block)
    for n in tl.static_range(len(terms.biases)):
        scores += _load_dense(terms.biases[n], share, columns, ROWS).to(tl.float32)
    for n in tl.static_range(len(terms.masks)):
        kept &= _load_dense(terms.masks[n], share, columns, ROWS) != 0
    if terms.diagonal is not None:
        kept &= columns <= (share.row + terms.diagonal + tl.arange(0, ROWS))[None, :, None]
    return tl.where(kept, scores, HIDDEN)


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return (1 / tl.where(total == 0, 1.0, total))[None, :, None]


@triton.jit
def _forward(
    x: Matrices, y: Matrices, terms: Terms, share: Share, BLOCKS: tl.constexpr, ROWS: tl.constexpr, LOOPS: tl.constexpr
) -> None:
    blocks = tl.arange(0, BLOCKS)
    if LOOPS:
        largest, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, share.count, BLOCKS):
            rows = _by_row(_scores(x, terms, share, first + blocks, ROWS))
            new_largest = tl.maximum(largest, tl.max(rows, 1))
            total = total * exp_below(largest, new_largest) + tl.sum(exp_below(rows, new_largest[:, None]), 1)
            largest = new_largest
        for first in range(0, share.count, BLOCKS):
            weights = exp_below(_scores(x, terms, share, first + blocks, ROWS), largest[None, :, None])
            _store(y, share, first + blocks, weights * _inverse(total))
    else:
        scores = _scores(x, terms, share, blocks, ROWS)
        weights = exp_below(scores, tl.maximum(tl.max(_by_row(scores), 1), LOWEST)[None, :, None])
        _store(y, share, blocks, weights * _inverse(tl.sum(_by_row(weights), 1)))


@triton.jit(do_not_specialize=["batch"])
def softmax_kernel(
    x: Matrices, y: Matrices, terms: Terms, records: tl.tensor, batch: tl.tensor, SHAPES: tl.constexpr
) -> None:
    share = _own_share(records, batch)
    for branch in tl.static_range(len(SHAPES)):
        if share.branch == branch:
            _forward(x, y, terms, share, SHAPES[branch][0], SHAPES[branch][1], SHAPES[branch][2])


class Gradients(NamedTuple):
    y: Matrices
    dy: Matrices
    dx: Matrices
    dscores: Matrices | None  # in fp32, for the biases
    scale: float
    block: tl.constexpr


@triton.jit
def _load_both(tensors: Gradients, share: Share, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    return _load(tensors.y, share, blocks, ROWS, tensors.block), _load(tensors.dy, share, blocks, ROWS, tensors.block)


@triton.jit
def _store_gradients(tensors: Gradients, share: Share, blocks: tl.tensor, dscores: tl.tensor) -> None:
    _store(tensors.dx, share, blocks, dscores * tensors.scale)
    if tensors.dscores is not None:
        _store(tensors.dscores, share, blocks, dscores)


@triton.jit
def _backward(tensors: Gradients, share: Share, BLOCKS: tl.constexpr, ROWS: tl.constexpr, LOOPS: tl.constexpr) -> None:
    blocks = tl.arange(0, BLOCKS)
    if LOOPS:
        delta = tl.zeros([ROWS], tl.float32)
        for first in range(0, share.count, BLOCKS):
            y, dy = _load_both(tensors, share, first + blocks, ROWS)
            delta += tl.sum(_by_row(y * dy), 1)
        for first in range(0, share.count, BLOCKS):
            y, dy = _load_both(tensors, share, first + blocks, ROWS)
            _store_gradients(tensors, share, first + blocks, y * (dy - delta[None, :, None]))
    else:
        y, dy = _load_both(tensors, share, blocks, ROWS)
        _store_gradients(tensors, share, blocks, y * (dy - tl.sum(_by_row(y * dy), 1)[None, :, None]))


@triton.jit(do_not_specialize=["batch"])
def softmax_backward_kernel(tensors: Gradients, records: tl.tensor, batch: tl.tensor, SHAPES: tl.constexpr) -> None:
    share = _own_share(records, batch)
    for branch in tl.static_range(len(SHAPES)):
        if share.branch == branch:
            _backward(tensors, share, SHAPES[branch][0], SHAPES[branch][1], SHAPES[branch][2])


def softmax(call: Softmax, y: Tensor, structure: Structure) -> None:
    tiles = softmax_tiles(current_gpu())
    shares, block = structure.tables(y.device, deal_rows, tiles.elements), structure.block
    read = (tuple(map(matrices_of, own)) for own in (call.biases, call.compressed_biases, call.masks))
    diagonal = (structure.columns - structure.rows) * block if call.causal else None
    terms = Terms(next(read), next(read), next(read), shares.columns, call.scale, diagonal, tl.constexpr(block))
    arguments = (matrices_of(call.x), matrices_of(y), terms, shares.records, y.shape[0], shares.shapes)
    launch(softmax_kernel, y.shape[0] * len(shares.records), *arguments, num_warps=tiles.warps)


def softmax_backward(
    y: Tensor, dy: Tensor, dx: Tensor, scale: float, has_biases: bool, structure: Structure
) -> Tensor | None:
    tiles, dscores = softmax_tiles(current_gpu()), empty(y, y.shape, torch.float32) if has_biases else None
    shares = structure.tables(y.device, deal_rows, tiles.elements)
    wide = None if dscores is None else matrices_of(dscores)
    tensors = Gradients(matrices_of(y), matrices_of(dy), matrices_of(dx), wide, scale, tl.constexpr(structure.block))
    arguments = (tensors, shares.records, y.shape[0], shares.shapes)
    launch(softmax_backward_kernel, y.shape[0] * len(shares.records), *arguments, num_warps=tiles.warps)
    return dscores
