"""The residual: what rounding a 16-bit output lost. It keeps the backward's delta, `sum(out * dout)`, accurate.

Each element has four bits: the last that the output keeps, and three more. That last bit tells which way the output
was rounded. A word holds the eight elements that one thread has of 32 columns of an MMA's accumulator, so column
`32 * g + 8 * j + 2 * t + e` is nibble `2 * j + e` of word `4 * g + t`. The words follow each row's LSE in `statistics`.
"""

import triton
import triton.language as tl

from pullback.device_lib.matrices import Matrices, row_pointers
from pullback.ops.attention import call

LSE_PARTS = tl.constexpr(call.LSE_PARTS)
# A word is saved as a float, and must not alarm those who look for NaN.
FINITE = tl.constexpr(call.FINITE_BITS)
_words_of = triton.constexpr_function(call.residual_words)


@triton.constexpr_function
def _lowest_bit(dtype: tl.dtype) -> int:
    """Of an element's four, in float32."""
    return 20 - int(dtype.fp_mantissa_width)


@triton.jit
def _shifts(columns: tl.tensor) -> tl.tensor:
    return ((columns & 24) + 4 * (columns & 1)).to(tl.uint32)[None, :]


@triton.jit
def packed_residual(tile: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of a float32 tile that is stored as `DTYPE`. Its `columns` count from 0."""
    ROWS: tl.constexpr = tile.shape[0]
    WORDS: tl.constexpr = _words_of(tile.shape[1])
    nibbles = (tile.to(tl.uint32, bitcast=True) + (1 << (_lowest_bit(DTYPE) - 1))) >> _lowest_bit(DTYPE) & 15
    by_thread = (nibbles << _shifts(columns)).reshape(ROWS, WORDS // 4, tile.shape[1] // (2 * WORDS), 4, 2)
    return (tl.sum(tl.sum(by_thread, 4), 2).reshape(ROWS, WORDS) & FINITE).to(tl.float32, bitcast=True)


@triton.jit
def _locate(
    statistics: Matrices,
    index: tl.tuple,
    queries: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Pointers to the words of `WIDTH` columns from `FIRST` on, and their mask."""
    words = tl.arange(0, _words_of(WIDTH))[None, :] + FIRST // 8
    steps = (words + LSE_PARTS).to(tl.int64) * (statistics.row // statistics.itemsize)
    return row_pointers(statistics, index, 0, queries)[:, None] + steps, present[:, None] & (words < _words_of(SIZE))


@triton.jit
def store_residual(
    out: Matrices,
    statistics: Matrices,
    index: tl.tuple,
    queries: tl.tensor,
    present: tl.tensor,
    rows: tl.tuple,
    SIZE: tl.constexpr,
) -> None:
    """For `rows` as in `head_tiles.py`, unless they are a partial result, which is float32."""
    if out.itemsize == 2:
        for part in tl.static_range(len(rows)):
            at = _locate(statistics, index, queries, present, part * rows[0].shape[1], rows[part].shape[1], SIZE)
            words = packed_residual(rows[part], tl.arange(0, rows[part].shape[1]), out.pointer.dtype.element_ty)
            tl.store(at[0], words, at[1])


@triton.jit
def _refined(tile: tl.tensor, words: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = tile.shape[0]
    GROUPS: tl.constexpr = words.shape[1] // 4
    LOWEST: tl.constexpr = _lowest_bit(tile.dtype)
    by_thread = words.to(tl.uint32, bitcast=True).reshape(ROWS, GROUPS, 1, 4, 1)
    spread = by_thread.broadcast_to(ROWS, GROUPS, tile.shape[1] // (8 * GROUPS), 4, 2).reshape(tile.shape)
    bits = tile.to(tl.float32).to(tl.uint32, bitcast=True)
    # At the top of a word, the difference of two nibbles wraps around, and has a sign.
    steps = ((spread << (_shifts(tl.arange(0, tile.shape[1])) ^ 28)) ^ (bits << (28 - LOWEST))) >> 28 << 28
    refined = (bits.to(tl.int32) + (steps.to(tl.int32) >> (28 - LOWEST))).to(tl.float32, bitcast=True)
    return refined if tile.dtype == tl.bfloat16 else tl.where(tile == 0, 0.0, refined)  # which may have underflowed


@triton.jit
def with_residual(
    rows: tl.tuple, statistics: Matrices, index: tl.tuple, queries: tl.tensor, present: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """The output's `rows`, in float32."""
    parts = ()
    for part in tl.static_range(len(rows)):
        at = _locate(statistics, index, queries, present, part * rows[0].shape[1], rows[part].shape[1], SIZE)
        parts += (_refined(rows[part], tl.load(at[0], at[1], other=0)),)
    return parts
