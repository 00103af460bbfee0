"""One operation under all of gather, scatter-add, fold, unfold and re-laying a tensor, and its PyTorch path.

    target[its map(row, column)] = sum(source[its map(row, column, term)] for each term)

Elements that are not valid read as zero, and are not written. `_move_kernel.py` does the same in Triton.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.coords._index import Index, Trace
from pullback.coords._program import ADD, DIVIDE, MULTIPLY, IndexMap, Program, compile_map
from pullback.runtime.dispatch import runs_kernels
from pullback.runtime.plan import opaque, unrecorded
from pullback.runtime.selftest import require

ELEMENTS_AT_ONCE = 2**20


class Move(NamedTuple):
    """Both maps take a coordinate for each of `rows` and then `columns`. The source's also takes those of `terms`."""

    rows: Sequence[int]
    columns: Sequence[int]
    source: IndexMap
    target: IndexMap
    terms: Sequence[int] = ()
    adds: bool = False  # to the target, whose elements may be reached many times

    @property
    def sizes(self) -> tuple[int, int, int]:
        return math.prod(self.rows), math.prod(self.columns), math.prod(self.terms)

    def programs(self, source: Tensor, target: Tensor) -> tuple[Program, Program]:
        rows, columns, terms = self.sizes

        def source_map(trace: Trace, row: Index, column: Index, term: Index) -> Sequence[Index | int]:
            return self.source(trace, *own_digits(trace, row, column), *trace.digits(term, self.terms))

        def own_digits(trace: Trace, row: Index, column: Index) -> list[Index]:
            return trace.digits(row, self.rows) + trace.digits(column, self.columns)

        # One more than there are, so that the checks for tiles that overhang are kept.
        return (
            compile_map(source, (rows + 1, columns + 1, terms), source_map),
            compile_map(
                target, (rows + 1, columns + 1), lambda trace, *at: self.target(trace, *own_digits(trace, *at))
            ),
        )


def as_it_is(trace: Trace, *indices: Index) -> Sequence[Index]:
    return indices


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def move(source: Tensor, target: Tensor, plan: Move) -> None:
    """Neither tensor is empty. A target that is added to has a dtype from `sum_dtype`."""
    if not runs_kernels(source.device, source.dtype):
        opaque(move_in_pytorch, source, target, plan)
        return
    with unrecorded():
        require("coords", source.device)
        from pullback.coords._move_kernel import launch_move

    launch_move(source, target, plan)


def move_in_pytorch(source: Tensor, target: Tensor, plan: Move) -> None:
    (rows, columns, terms), (reading, writing) = plan.sizes, plan.programs(source, target)
    source, target, device = _storage_of(source), _storage_of(target), source.device
    width = min(columns, ELEMENTS_AT_ONCE)
    height = ELEMENTS_AT_ONCE // width
    for top, left in itertools.product(range(0, rows, height), range(0, columns, width)):
        row = torch.arange(top, min(top + height, rows), device=device)[:, None]
        column = torch.arange(left, min(left + width, columns), device=device)[None, :]
        total = None
        for term in range(terms):
            offsets, valid = _run(reading, row, column, row.new_tensor(term))
            values = source.take(offsets * valid).masked_fill_(~valid, 0)
            total = values if total is None else total.to(sum_dtype(source.dtype)) + values
        assert total is not None
        offsets, valid = _run(writing, row, column)
        if not valid.all():
            offsets, total = offsets[valid], total[valid]
        target.index_put_((offsets,), total.to(target.dtype), accumulate=plan.adds)


def _storage_of(tensor: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,))


def _run(program: Program, row: Tensor, column: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    values = [row, column, *others, *row.new_tensor(program.numbers)]
    valid = row.new_ones((), dtype=torch.bool)
    for at in range(0, len(program.code), 3):
        operation, a, b = program.code[at], values[program.code[at + 1]], values[program.code[at + 2]]
        if operation == ADD:
            values.append(a + b)
        elif operation == MULTIPLY:
            values.append(a * b)
        elif operation == DIVIDE:
            values.append(a // b)
        else:
            valid = valid & (a >= 0) & (a < b)
            values.append(a)
    shape = (len(row), column.shape[1])
    return values[-1].expand(shape), valid.expand(shape)
