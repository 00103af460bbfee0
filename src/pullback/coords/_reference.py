"""The copy in PyTorch operators, a chunk at a time: for CPUs, float64 and deterministic scatter-adds."""

import itertools

import torch
from torch import Tensor

from pullback.coords._copy import Copy, accumulator_dtype
from pullback.coords._program import ADD, DIVIDE, MULTIPLY, IndexProgram

ELEMENTS_PER_CHUNK = 2**20


def copy(source: Tensor, target: Tensor, call: Copy) -> None:
    (rows, columns, terms), (reading, writing) = call.sizes, call.programs(source, target)
    source, target, device = _storage_of(source), _storage_of(target), source.device
    width = min(columns, ELEMENTS_PER_CHUNK)
    height = ELEMENTS_PER_CHUNK // width
    for top, left in itertools.product(range(0, rows, height), range(0, columns, width)):
        row = torch.arange(top, min(top + height, rows), device=device)[:, None]
        column = torch.arange(left, min(left + width, columns), device=device)[None, :]
        total = None
        for term in range(terms):
            offsets, valid = _run(reading, row, column, row.new_tensor(term))
            values = source.take(offsets * valid).masked_fill_(~valid, 0)
            total = values if total is None else total.to(accumulator_dtype(source.dtype)) + values
        assert total is not None
        offsets, valid = _run(writing, row, column)
        if not valid.all():
            offsets, total = offsets[valid], total[valid]
        target.index_put_((offsets,), total.to(target.dtype), accumulate=call.accumulates)


def _storage_of(tensor: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,))


def _run(program: IndexProgram, row: Tensor, column: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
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
