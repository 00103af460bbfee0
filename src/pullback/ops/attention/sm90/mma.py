"""A consumer's tiles: their layouts, their products, and what happens to a score. A tile is `[owned, walked]`."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pullback.device_lib.exponentials import HIDDEN
from pullback.ops.attention.common.score_mod import scaled_sum
from pullback.ops.attention.sm90.kernel import ROWS, Pipes, Scoring, acquire, release, steps_in_band
from pullback.ops.attention.sm90.scheduler import END, INDEX, MATRICES, ROW, START, free_note, noted
from pullback.runtime._triton_compat import first_of

async_store = first_of(tma, "async_store", "async_copy_shared_to_global")
reinterpret = first_of(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


class Job(NamedTuple):
    """One consumer's share."""

    note: gl.tensor  # the slots
    stationary: gl.tensor
    row: gl.tensor
    start: gl.tensor
    end: gl.tensor
    before: gl.tensor  # the job's steps that it does not need
    after: gl.tensor


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_layout(columns: int) -> Any:
    """Of a number for each row of a product."""
    return gl.SliceLayout(1, product_layout(columns))


@gluon.constexpr_function
def _matrix_layout(box: Any) -> Any:
    return gl.NVMMASharedLayout(box.swizzle_byte_width, box.element_bitwidth)


@gluon.jit
def matrix_in(
    buffer: gl.shared_memory_descriptor, slot: gl.tensor, MATRIX: gl.constexpr
) -> gl.shared_memory_descriptor:
    box = buffer.index(slot)
    shape: gl.constexpr = [box.shape[1], box.shape[3], box.shape[4]]
    return reinterpret(box, box.dtype, shape, _matrix_layout(box.layout)).index(MATRIX)


@gluon.jit
def term_in(pipes: Pipes, slot: gl.tensor, MATRIX: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """`[1, STEP]`"""
    box = pipes.terms[0].index(slot)
    vectors = reinterpret(box, gl.float32, [box.shape[1], STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return vectors.index(MATRIX).load(gl.SliceLayout(0, product_layout(STEP)))[None, :]


@gluon.jit
def open_job(
    pipes: Pipes, scoring: Scoring, note: gl.tensor, turn: gl.tensor, CONSUMER: gl.constexpr, STEP: gl.constexpr
) -> Job:
    row = noted(pipes.notes, note, ROW) + CONSUMER * ROWS
    first, last = noted(pipes.notes, note, START), noted(pipes.notes, note, END)
    start, end = steps_in_band(scoring, row, row + ROWS - 1, first, gl.where(row < scoring.length, last, first), STEP)
    return Job(note, acquire(pipes.stationary, turn), row, start, end, start - first, last - end)


@gluon.jit
def owned_tiles(pipes: Pipes, job: Job, TENSOR: gl.constexpr, CONSUMER: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """For each matrix. ptxas 12.8 can overwrite an operand that a loop keeps in registers, so these stay there."""
    COUNT: gl.constexpr = TILES.matrices
    tiles = ()
    for m in gl.static_range(COUNT):
        tiles += (matrix_in(pipes.owned_tiles[TENSOR], job.stationary * TILES.consumers + CONSUMER, m),)
    return tiles


@gluon.jit
def close_job(
    pipes: Pipes, targets: gl.tuple, job: Job, results: gl.tuple, CONSUMER: gl.constexpr, TILES: gl.constexpr
) -> None:
    """`results` has each matrix's tile, for each target."""
    for n in gl.static_range(len(targets)):
        for m in gl.static_range(len(results[n])):
            owned_tiles(pipes, job, n, CONSUMER, TILES)[m].store(results[n][m].to(targets[n].dtype))
    fence_async_shared()
    corner = [
        noted(pipes.notes, job.note, INDEX),
        noted(pipes.notes, job.note, INDEX + 1),
        noted(pipes.notes, job.note, INDEX + 2),
        job.row,
        0,
    ]
    for n in gl.static_range(len(targets)):
        async_store(targets[n], corner, pipes.owned_tiles[n].index(job.stationary * TILES.consumers + CONSUMER))
    tma.store_wait(0)
    release(pipes.stationary, job.stationary)
    free_note(job.note, TILES.consumers)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS, COLUMNS], 0, gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_products(stationary: gl.shared_memory_descriptor, streamed: gl.shared_memory_descriptor) -> gl.tensor:
    """owned @ walked.T"""
    return warpgroup_mma(stationary, streamed.permute((1, 0)), zeros(streamed.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: gl.tensor, like: gl.shared_memory_descriptor) -> gl.tensor:
    """For `tile @ like`. It stays in the registers that it has."""
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(like.shape[1]), 2)
    return gl.convert_layout(tile.to(like.dtype), layout, assert_trivial=True)


@gluon.jit
def by_row(vector: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(vector, row_layout(COLUMNS), assert_trivial=True)[:, None]


@gluon.jit
def _widened(tile: gl.tensor) -> gl.tensor:
    if tile.dtype == gl.bfloat16:  # the compiler takes three instructions for a pair
        pair: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(pair, "=r,=r,r", [tile], gl.float32, is_pure=True, pack=2)
    else:
        return tile.to(gl.float32)


@gluon.jit
def load_bias(
    pipes: Pipes, slot: gl.tensor, CONSUMER: gl.constexpr, TILES: gl.constexpr, BY_KEY: gl.constexpr
) -> gl.tuple:
    """() or the one tile that the job's matrices share."""
    if len(pipes.bias) == 0:
        return ()
    else:
        tile = matrix_in(pipes.bias[0], slot * TILES.consumers + CONSUMER, 0)
        return (_widened((tile.permute((1, 0)) if BY_KEY else tile).load(product_layout(TILES.step))),)


@gluon.jit
def is_on_band(scoring: Scoring, row: gl.tensor, at: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    on_band = gl.cast(0, gl.int1)
    if scoring.low is not None:
        on_band |= at - (row + ROWS - 1) < scoring.low
    if scoring.high is not None:
        on_band |= at + STEP - 1 - row > scoring.high
    return on_band


@gluon.jit
def within_band(scores: gl.tensor, scoring: Scoring, row: gl.tensor, at: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = scores.type.layout
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout))[None, :]
    # Only these two bits of a column depend on the thread. Moved across the comparison, they leave it a constant;
    # or else ptxas 13 keeps every column in a register of its own, and spills.
    rows = (row - at + gl.arange(0, ROWS, gl.SliceLayout(1, layout)))[:, None] - (columns & 6)
    columns &= ~6
    if scoring.low is not None:
        scores = gl.where(columns >= rows + scoring.low, scores, HIDDEN)
    if scoring.high is not None:
        scores = gl.where(columns <= rows + scoring.high, scores, HIDDEN)
    return scores


@gluon.jit
def scores_of_queries(
    products: gl.tensor, pipes: Pipes, scoring: Scoring, bias: gl.tuple, place: gl.tuple, MATRIX: gl.constexpr
) -> gl.tensor:
    job, slot, at, edge = place
    if scoring.has_key_bias:
        scores = scaled_sum(products, scoring.scale, bias + (term_in(pipes, slot, MATRIX, products.shape[1]),))
    else:
        scores = scaled_sum(products, scoring.scale, bias)
    if len(pipes.terms) > 0 and at + scores.shape[1] > edge:
        # A matrix past the last has zeros for terms, and would let a hidden NaN into the bias's gradient.
        kept = term_in(pipes, slot, MATRIX, scores.shape[1]) != HIDDEN
        kept &= noted(pipes.notes, job.note, MATRICES) > MATRIX
        scores = gl.where(kept, scores, HIDDEN)
    if (scoring.low is not None or scoring.high is not None) and is_on_band(scoring, job.row, at, scores.shape[1]):
        scores = within_band(scores, scoring, job.row, at)
    return scores


@gluon.jit
def thread_sums(tile: gl.tensor) -> gl.tensor:
    """`[ROWS, 4]`: what each of a row's four threads holds of it. Adding those needs shuffles, and can wait."""
    return gl.sum(gl.sum(tile.reshape(ROWS, tile.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def row_sums(sums: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 1), row_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def scale_sums(sums: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(factor, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
