"""A consumer's tiles: their layouts in registers and shared memory, their WGMMAs, and the epilogue.

A tile of scores is `[stationary, streamed]`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from pullback.ops.attention.sm90.params import ROWS, ConsumerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage, consumer_release
from pullback.ops.attention.sm90.scheduler import INDEX, WorkTile, free_work, length_of, queued
from pullback.ops.attention.sm90.varlen import BOUND
from pullback.runtime._triton_compat import first_of

async_store = first_of(tma, "async_store", "async_copy_shared_to_global")
reinterpret = first_of(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


@gluon.constexpr_function
def accumulator_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_layout(columns: int) -> Any:
    """Of a number for each row of an accumulator."""
    return gl.SliceLayout(1, accumulator_layout(columns))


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
def term_in(smem: SharedStorage, slot: gl.tensor, MATRIX: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """`[1, STEP]`"""
    box = smem.terms[0].index(slot)
    vectors = reinterpret(box, gl.float32, [box.shape[1], STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return vectors.index(MATRIX).load(gl.SliceLayout(0, accumulator_layout(STEP)))[None, :]


@gluon.jit
def stationary_tiles(
    smem: SharedStorage, work: WorkTile, TENSOR: gl.constexpr, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """For each matrix. They stay in shared memory.

    ptxas 12.8 can overwrite a WGMMA's operand that a loop keeps in registers, if another has its shape.
    """
    COUNT: gl.constexpr = CONFIG.matrices
    tiles = ()
    for m in gl.static_range(COUNT):
        tiles += (matrix_in(smem.stationary_tiles[TENSOR], work.stationary * CONFIG.consumers + CONSUMER, m),)
    return tiles


@gluon.jit
def corner_of(smem: SharedStorage, params: ConsumerParams, work: WorkTile, column: gl.tensor) -> gl.tuple:
    """For TMA: where the consumer's rows lie in a result."""
    return (
        queued(smem.queue, work.queue_slot, INDEX),
        queued(smem.queue, work.queue_slot, INDEX + 1),
        queued(smem.queue, work.queue_slot, INDEX + 2),
        work.row + BOUND - length_of(smem, params, work.queue_slot) if params.is_varlen else work.row,
        gl.cast(column, gl.int32),
    )


@gluon.jit
def epilogue(
    smem: SharedStorage,
    params: ConsumerParams,
    targets: gl.tuple,
    work: WorkTile,
    results: gl.tuple,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`results` has each matrix's tile, for each target."""
    for n in gl.static_range(len(targets)):
        for m in gl.static_range(len(results[n])):
            stationary_tiles(smem, work, n, CONSUMER, CONFIG)[m].store(results[n][m].to(targets[n].dtype))
    fence_async_shared()
    corner = corner_of(smem, params, work, 0)
    for n in gl.static_range(len(targets)):
        async_store(targets[n], corner, smem.stationary_tiles[n].index(work.stationary * CONFIG.consumers + CONSUMER))
    tma.store_wait(0)
    consumer_release(smem.stationary, work.stationary)
    free_work(work.queue_slot, CONFIG.consumers)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS, COLUMNS], 0, gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def start_wgmma(stationary: gl.shared_memory_descriptor, streamed: gl.shared_memory_descriptor) -> gl.tensor:
    """stationary @ streamed.T"""
    return warpgroup_mma(stationary, streamed.permute((1, 0)), zeros(streamed.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: gl.tensor, like: gl.shared_memory_descriptor) -> gl.tensor:
    """For `tile @ like`. It stays in the registers that it has."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(like.shape[1]), 2)
    return gl.convert_layout(tile.to(like.dtype), layout, assert_trivial=True)


@gluon.jit
def by_row(vector: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(vector, row_layout(COLUMNS), assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(tile: gl.tensor) -> gl.tensor:
    """`[ROWS, 4]`: what each of a row's four threads holds of it. Adding those needs shuffles, and can wait."""
    return gl.sum(gl.sum(tile.reshape(ROWS, tile.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def row_sums(sums: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 1), row_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def along_rows(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    """For a tile whose rows lie with the threads that have them in an accumulator."""
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]
