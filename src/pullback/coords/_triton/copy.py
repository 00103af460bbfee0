"""The copy of `_copy.py`. A program computes one tile of rows and columns, and loops over the terms."""

import triton
import triton.language as tl
from torch import Tensor

from pullback.coords._copy import Copy
from pullback.coords._program import IndexProgram
from pullback.coords._triton.operand import Operand, as_operand, fastest_axis, load, store, tile_columns, tile_rows
from pullback.runtime.launch import launch
from pullback.runtime.sizes import ceil_div, next_power_of_two

SMALL = 2**20  # elements


@triton.jit(do_not_specialize=["column_tiles", "terms"])
def pullback_coords_copy(
    source: Operand,
    target: Operand,
    column_tiles: tl.tensor,
    terms: tl.tensor | None,
    rounds_like: tl.tensor | None,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
) -> None:
    IS_INT64: tl.constexpr = source.is_int64 or target.is_int64
    rows = tile_rows(tl.program_id(0) // column_tiles, ROWS, IS_INT64)
    columns = tile_columns(tl.program_id(0) % column_tiles, COLUMNS, IS_INT64)
    if terms is None:
        total = load(source, (rows, columns, 0))
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.float32 if source.pointer.dtype.element_ty.is_floating() else tl.int64)
        for term in range(terms):
            total += load(source, (rows, columns, term)).to(total.dtype)
    if rounds_like is not None:
        total = total.to(rounds_like.dtype.element_ty)
    store(target, (rows, columns), total, ACCUMULATES)


def _tile(call: Copy, source: IndexProgram, target: IndexProgram) -> tuple[tuple[int, int], int]:
    """Rows and columns, and warps."""
    (*sizes, terms), reads_along, writes_along = call.sizes, fastest_axis(source), fastest_axis(target)
    if sizes[0] * sizes[1] < SMALL:  # a weight, say: small tiles spread it over the GPU
        elements, warps = 512, 4
    elif terms > 1:
        elements, warps = 2048, 4
    elif source.vectors[reads_along] == 1:  # index arithmetic binds: amortise it over more elements a thread
        elements, warps = 2048, 1
    else:
        elements, warps = 4096, 4
    # A transpose wants square tiles, unless they would split the target's short rows at unaligned offsets.
    length = sizes[writes_along]
    is_square = reads_along != writes_along and (length > 256 or length % 64 == 0)
    side = min(next_power_of_two(length), 64 if is_square else 256)
    return ((elements // side, side) if writes_along else (side, elements // side)), warps


def copy(source: Tensor, target: Tensor, call: Copy, rounds_like: Tensor | None = None) -> None:
    """The values pass through the dtype of `rounds_like`, which is not read."""
    (*sizes, terms), (reading, writing) = call.sizes, call.programs(source, target)
    tile, warps = _tile(call, reading, writing)
    # Triton gives both sides the longer vector's register layout, which uncoalesces a side that has no vector.
    axis = fastest_axis(reading)
    has_scalar_side = axis == fastest_axis(writing) and 1 in (reading.vectors[axis], writing.vectors[axis])
    longest = 2 if has_scalar_side else 8
    operands = [as_operand(source, reading, longest), as_operand(target, writing, longest)]
    if has_scalar_side and any(own.is_transposed for own in operands):  # or their register layouts differ
        operands = [own._replace(is_transposed=tl.constexpr(True)) for own in operands]
    row_tiles, column_tiles = map(ceil_div, sizes, tile)
    arguments = (*operands, column_tiles, terms if terms > 1 else None, rounds_like, *tile, call.accumulates)
    launch(pullback_coords_copy, row_tiles * column_tiles, *arguments, num_warps=warps)
