"""Softmax over the stored entries of each row, forward and backward.

    y = softmax(scale * x + bias)      dscores = y * (dy - sum(y * dy))      dx = scale * dscores

A block row is contiguous in memory. A program takes as many of its rows as fit whole in registers, so every element is
read once. The kernels have a branch for each power of two of blocks in a row, which gives all programs about the same
work. A row too long for any branch gets an online softmax, and is read twice.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pullback.device_lib.exponentials import LOWEST, NEG_INF, exp_below
from pullback.device_lib.matrices import Matrices, matrices_of, start_of_row, unravel
from pullback.ops.block_layout.structure import Structure
from pullback.ops.sparse.call import Softmax
from pullback.ops.sparse.triton.heuristics import SoftmaxConfig
from pullback.runtime.launch import launch
from pullback.runtime.plan import empty

LEAST_RUN = 64  # contiguous elements, in any tile


class RowSchedule(NamedTuple):
    records: Any  # a `WorkTile` for each program of a sample
    columns: Any  # of each stored block
    shapes: tuple[tuple[int, int, bool], ...]  # each branch's blocks and rows, and whether it loops


class WorkTile(NamedTuple):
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


def schedule_rows(structure: Structure, elements: int) -> RowSchedule:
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
    return RowSchedule(np.concatenate(records).astype(np.int32), places.column.astype(np.int32), tuple(shapes))


@triton.jit
def _own_work_tile(records: tl.tensor, batch: tl.tensor) -> WorkTile:
    """The sample varies fastest, so that the longest rows of all start first, and a shared bias stays in L2."""
    digits, number = unravel(tl.program_id(0), (batch,))
    at = records + 5 * number.to(tl.int64)
    return WorkTile(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), digits[0])


@triton.jit
def _compressed(x: Matrices, work: WorkTile, blocks: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Pointers to `[blocks, rows, columns]`, and which of them the row has."""
    bases = start_of_row(x, (work.sample, work.first + blocks), work.row % BLOCK) + tl.zeros_like(blocks)
    rows, columns = tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, BLOCK).to(tl.int64)[None, :]
    steps = rows * (x.row // x.itemsize) + columns * x.column
    return bases[:, None, None] + steps[None, :, :], (blocks < work.count)[:, None, None]


@triton.jit
def _load(x: Matrices, work: WorkTile, blocks: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    pointers, inside = _compressed(x, work, blocks, ROWS, BLOCK)
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def _store(x: Matrices, work: WorkTile, blocks: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _compressed(x, work, blocks, tile.shape[1], tile.shape[2])
    tl.store(pointers, tile, inside)


@triton.jit
def _load_dense(term: Matrices, work: WorkTile, columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, ROWS).to(tl.int64)[None, :, None] * (term.row // term.itemsize)
    base = start_of_row(term, (work.sample, work.head), work.row)
    return tl.load(base + rows + columns.to(tl.int64) * term.column)


@triton.jit
def _by_row(tile: tl.tensor) -> tl.tensor:
    """Blocks and columns as one axis, so that a reduction starts within each thread."""
    return tile.permute(1, 0, 2).reshape(tile.shape[1], tile.shape[0] * tile.shape[2])


@triton.jit
def _scores(x: Matrices, terms: Terms, work: WorkTile, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    scores, inside = _load(x, work, blocks, ROWS, terms.block) * terms.scale, blocks < work.count
    first_columns = tl.load(terms.columns + work.first + blocks, inside, other=0) * terms.block
    columns, kept = first_columns[:, None, None] + tl.arange(0, terms.block)[None, None, :], inside[:, None, None]
    for n in tl.static_range(len(terms.compressed_biases)):
        scores += _load(terms.compressed_biases[n], work, blocks, ROWS, terms.block)
    for n in tl.static_range(len(terms.biases)):
        scores += _load_dense(terms.biases[n], work, columns, ROWS).to(tl.float32)
    for n in tl.static_range(len(terms.masks)):
        kept &= _load_dense(terms.masks[n], work, columns, ROWS) != 0
    if terms.diagonal is not None:
        kept &= columns <= (work.row + terms.diagonal + tl.arange(0, ROWS))[None, :, None]
    return tl.where(kept, scores, NEG_INF)


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return (1 / tl.where(total == 0, 1.0, total))[None, :, None]


@triton.jit
def _forward(
    x: Matrices,
    y: Matrices,
    terms: Terms,
    work: WorkTile,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    blocks = tl.arange(0, BLOCKS)
    if LOOPS:
        largest, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, work.count, BLOCKS):
            rows = _by_row(_scores(x, terms, work, first + blocks, ROWS))
            new_largest = tl.maximum(largest, tl.max(rows, 1))
            total = total * exp_below(largest, new_largest) + tl.sum(exp_below(rows, new_largest[:, None]), 1)
            largest = new_largest
        for first in range(0, work.count, BLOCKS):
            weights = exp_below(_scores(x, terms, work, first + blocks, ROWS), largest[None, :, None])
            _store(y, work, first + blocks, weights * _inverse(total))
    else:
        scores = _scores(x, terms, work, blocks, ROWS)
        weights = exp_below(scores, tl.maximum(tl.max(_by_row(scores), 1), LOWEST)[None, :, None])
        _store(y, work, blocks, weights * _inverse(tl.sum(_by_row(weights), 1)))


@triton.jit(do_not_specialize=["batch"])
def pullback_sparse_softmax_fwd(
    x: Matrices, y: Matrices, terms: Terms, records: tl.tensor, batch: tl.tensor, SHAPES: tl.constexpr
) -> None:
    work = _own_work_tile(records, batch)
    for branch in tl.static_range(len(SHAPES)):
        if work.branch == branch:
            _forward(x, y, terms, work, SHAPES[branch][0], SHAPES[branch][1], SHAPES[branch][2])


class Gradients(NamedTuple):
    y: Matrices
    dy: Matrices
    dx: Matrices
    dscores: Matrices | None  # in fp32, for the biases
    scale: float
    block: tl.constexpr


@triton.jit
def _load_both(tensors: Gradients, work: WorkTile, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    return _load(tensors.y, work, blocks, ROWS, tensors.block), _load(tensors.dy, work, blocks, ROWS, tensors.block)


@triton.jit
def _store_gradients(tensors: Gradients, work: WorkTile, blocks: tl.tensor, dscores: tl.tensor) -> None:
    _store(tensors.dx, work, blocks, dscores * tensors.scale)
    if tensors.dscores is not None:
        _store(tensors.dscores, work, blocks, dscores)


@triton.jit
def _backward(
    tensors: Gradients, work: WorkTile, BLOCKS: tl.constexpr, ROWS: tl.constexpr, LOOPS: tl.constexpr
) -> None:
    blocks = tl.arange(0, BLOCKS)
    if LOOPS:
        delta = tl.zeros([ROWS], tl.float32)
        for first in range(0, work.count, BLOCKS):
            y, dy = _load_both(tensors, work, first + blocks, ROWS)
            delta += tl.sum(_by_row(y * dy), 1)
        for first in range(0, work.count, BLOCKS):
            y, dy = _load_both(tensors, work, first + blocks, ROWS)
            _store_gradients(tensors, work, first + blocks, y * (dy - delta[None, :, None]))
    else:
        y, dy = _load_both(tensors, work, blocks, ROWS)
        _store_gradients(tensors, work, blocks, y * (dy - tl.sum(_by_row(y * dy), 1)[None, :, None]))


@triton.jit(do_not_specialize=["batch"])
def pullback_sparse_softmax_bwd(tensors: Gradients, records: tl.tensor, batch: tl.tensor, SHAPES: tl.constexpr) -> None:
    work = _own_work_tile(records, batch)
    for branch in tl.static_range(len(SHAPES)):
        if work.branch == branch:
            _backward(tensors, work, SHAPES[branch][0], SHAPES[branch][1], SHAPES[branch][2])


def softmax(call: Softmax, y: Tensor, structure: Structure, config: SoftmaxConfig) -> None:
    schedule, block = structure.tables(y.device, schedule_rows, config.elements), structure.block
    read = (tuple(map(matrices_of, own)) for own in (call.biases, call.compressed_biases, call.masks))
    diagonal = (structure.columns - structure.rows) * block if call.causal else None
    terms = Terms(next(read), next(read), next(read), schedule.columns, call.scale, diagonal, tl.constexpr(block))
    arguments = (matrices_of(call.x), matrices_of(y), terms, schedule.records, y.shape[0], schedule.shapes)
    launch(pullback_sparse_softmax_fwd, y.shape[0] * len(schedule.records), *arguments, num_warps=config.warps)


def softmax_backward(
    y: Tensor, dy: Tensor, dx: Tensor, scale: float, has_biases: bool, structure: Structure, config: SoftmaxConfig
) -> Tensor | None:
    dscores = empty(y, y.shape, torch.float32) if has_biases else None
    schedule = structure.tables(y.device, schedule_rows, config.elements)
    wide = None if dscores is None else matrices_of(dscores)
    tensors = Gradients(matrices_of(y), matrices_of(dy), matrices_of(dx), wide, scale, tl.constexpr(structure.block))
    arguments = (tensors, schedule.records, y.shape[0], schedule.shapes)
    launch(pullback_sparse_softmax_bwd, y.shape[0] * len(schedule.records), *arguments, num_warps=config.warps)
    return dscores
