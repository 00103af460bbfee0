"""`_move.py` in Triton. A program owns a tile of rows and columns, and walks the terms."""

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._move import Move
from pullback.coords._operand import Operand, as_operand, fastest_axis, load, store, tile_columns, tile_rows
from pullback.coords._program import Program
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, next_power_of_two

SMALL = 2**20  # elements


@triton.jit(do_not_specialize=["column_tiles", "terms"])
def move_kernel(
    source: Operand,
    target: Operand,
    column_tiles: tl.tensor,
    terms: tl.tensor | None,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    IS_WIDE: tl.constexpr = source.is_wide or target.is_wide
    rows = tile_rows(tl.program_id(0) // column_tiles, ROWS, IS_WIDE)
    columns = tile_columns(tl.program_id(0) % column_tiles, COLUMNS, IS_WIDE)
    if terms is None:
        total = load(source, (rows, columns, 0))
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.float32 if source.pointer.dtype.element_ty.is_floating() else tl.int64)
        for term in range(terms):
            total += load(source, (rows, columns, term)).to(total.dtype)
    store(target, (rows, columns), total, ADDS)


def _tile(plan: Move, source: Program, target: Program) -> tuple[tuple[int, int], int]:
    """Rows and columns, and warps."""
    (*sizes, terms), reads_along, writes_along = plan.sizes, fastest_axis(source), fastest_axis(target)
    if sizes[0] * sizes[1] < SMALL:  # a weight, say: small tiles spread it over the GPU
        elements, warps = 512, 4
    elif terms > 1:
        elements, warps = 2048, 4
    elif source.vectors[reads_along] == 1:  # index work binds, and a thread that holds more shares it better
        elements, warps = 2048, 1
    else:
        elements, warps = 4096, 4
    # A transposition wants a square, unless that would cut short rows of the target at unaligned places.
    length = sizes[writes_along]
    is_square = reads_along != writes_along and (length > 256 or length % 64 == 0)
    side = min(next_power_of_two(length), 64 if is_square else 256)
    return ((elements // side, side) if writes_along else (side, elements // side)), warps


def launch_move(source: Tensor, target: Tensor, plan: Move) -> None:
    (*sizes, terms), (reading, writing) = plan.sizes, plan.programs(source, target)
    tile, warps = _tile(plan, reading, writing)
    # Triton lays both sides out for the longer vector, which would scatter the accesses of a side that has none.
    axis = fastest_axis(reading)
    is_lopsided = axis == fastest_axis(writing) and 1 in (reading.vectors[axis], writing.vectors[axis])
    longest = 2 if is_lopsided else 8
    operands = [as_operand(source, reading, longest), as_operand(target, writing, longest)]
    if is_lopsided and any(own.is_turned for own in operands):  # both turn, or they would not share a layout
        operands = [own._replace(is_turned=tl.constexpr(True)) for own in operands]
    row_tiles, column_tiles = map(ceil_div, sizes, tile)
    arguments = (*operands, column_tiles, terms if terms > 1 else None, *tile, plan.adds)
    launch(move_kernel, row_tiles * column_tiles, *arguments, num_warps=warps)
