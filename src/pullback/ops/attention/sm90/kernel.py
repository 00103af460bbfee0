"""The sm90 kernel: persistent and warp-specialized, with one program on each SM (but see `selection.py`).

A producer warp group draws work tiles from `scheduler.py`, and copies their operands into shared memory with TMA. Two
or three consumer warp groups compute (`consumers.py`). They wait for the pipelines and never for each other, so one's
exponentials overlap another's WGMMAs, and the next work tile's loads overlap this one's epilogue.

The consumers' function makes it the forward, bwd_dq or bwd_dkdv.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from pullback.device_lib.matrices import offset_of, row_pointers
from pullback.ops.attention.sm90.heuristics import kernel_name
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams, SchedulerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage, allocate_pipeline, producer_acquire
from pullback.ops.attention.sm90.preprocess import UNFOLDED
from pullback.ops.attention.sm90.scheduler import (
    INDEX,
    MATRICES,
    allocate_queue,
    post_work,
    steps_in_window,
    wait_until_free,
    work_tile_of,
)
from pullback.ops.attention.sm90.selection import position_of
from pullback.ops.attention.sm90.varlen import Side, sides_of
from pullback.ops.block_layout.schedule_device import COUNT, FIRST_ENTRY
from pullback.runtime._triton_compat import first_of

async_load = first_of(tma, "async_load", "async_copy_global_to_shared")


@gluon.jit
def _tma_load(
    source: tma.tensor_descriptor,
    origin: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """Whatever lies outside the tensor arrives as zeros."""
    async_load(source, [origin[0], origin[1], origin[2], origin[3] + row, column], barrier, target)


@gluon.jit
def _load_stationary(
    smem: SharedStorage,
    stationary: gl.tuple,
    work: gl.tensor,
    origin: gl.tuple,
    row: gl.tensor,
    CONSUMERS: gl.constexpr,
) -> None:
    slot = producer_acquire(smem.stationary, work)
    barrier = smem.stationary.full.index(slot)
    mbarrier.expect(barrier, len(stationary) * CONSUMERS * stationary[0].block_type.nbytes)
    for n in gl.static_range(len(stationary)):
        for consumer in gl.static_range(CONSUMERS):
            target = smem.stationary_tiles[n].index(slot * CONSUMERS + consumer)
            _tma_load(stationary[n], origin, row + consumer * ROWS, 0, barrier, target)


@gluon.jit
def _load_step(
    smem: SharedStorage,
    sources: gl.tuple,
    turn: gl.tensor,
    coord: gl.tuple,
    BY_KEY: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> None:
    _, streamed, cleaned, terms, bias = sources
    of_rows, of_terms, first_term, row, at, edge = coord
    TERMS: gl.constexpr = len(terms) * (3 if BY_KEY else 1)
    slot = producer_acquire(smem.streamed, turn)
    barrier = smem.streamed.full.index(slot)
    mbarrier.expect(barrier, _bytes_of(streamed, 1) + _bytes_of(terms, TERMS) + _bytes_of(bias, CONSUMERS))
    if len(cleaned) > 0 and at + streamed[0].block_type.shape[3] > edge:
        for n in gl.static_range(2):
            _tma_load(cleaned[n], of_rows, at, 0, barrier, smem.streamed_tiles[n].index(slot))
    else:
        for n in gl.static_range(2):
            _tma_load(streamed[n], of_rows, at, 0, barrier, smem.streamed_tiles[n].index(slot))
    for n in gl.static_range(TERMS):
        _tma_load(terms[0], of_terms, n, first_term + at, barrier, smem.terms[0].index(slot * TERMS + n))
    for consumer in gl.static_range(len(bias) * CONSUMERS):
        first, target = row + consumer * ROWS, smem.bias[0].index(slot * CONSUMERS + consumer)
        _tma_load(bias[0], of_terms, at if BY_KEY else first, first if BY_KEY else at, barrier, target)


@gluon.jit
def _post(
    smem: SharedStorage,
    scheduler: SchedulerParams,
    params: ConsumerParams,
    coord: gl.tuple,
    stationary: Side,
    streamed: Side,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Returns the work tile's first step, its end, and the edge."""
    STEP: gl.constexpr = CONFIG.step
    work, index, row, diagonal = coord
    edge, end = streamed.length, streamed.length
    if scheduler.edges is not None:
        edge = gl.load(row_pointers(scheduler.edges, index, 0, 0))
        past_kept = gl.load(row_pointers(scheduler.edges, index, 0, 1))
        end = gl.where(row < past_kept, end, 0) if scheduler.by_key else past_kept
    first = row + diagonal
    start, end = steps_in_window(params, first, first + ROWS * CONFIG.consumers - 1, 0, gl.cdiv(end, STEP), STEP)
    if scheduler.records is not None:
        BLOCK: gl.constexpr = ROWS * CONFIG.consumers
        start = gl.load(row_pointers(scheduler.records, index, row // BLOCK, FIRST_ENTRY)) * (BLOCK // STEP)
        end = start + gl.load(row_pointers(scheduler.records, index, row // BLOCK, COUNT)) * (BLOCK // STEP)
    copy = index[1] // CONFIG.matrices % scheduler.copies
    vectors = offset_of(index, scheduler.vector_strides) + stationary.first_vector
    sums = offset_of(index + (copy,), scheduler.sum_strides)
    fields = stationary.origin[:3] + (scheduler.sizes[1] - index[1], row, start, end, edge, vectors, sums)
    fields += (gl.load(scheduler.counters + UNFOLDED),)
    if params.is_varlen:
        fields += (stationary.length, diagonal)
    post_work(smem.queue, work, INDEX, fields, CONFIG.consumers)
    return start, end, edge


@gluon.jit
def _produce(
    smem: SharedStorage,
    sources: gl.tuple,
    scheduler: SchedulerParams,
    params: ConsumerParams,
    section: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    work, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    index, tile, is_past = work_tile_of(gl.program_id(0), scheduler, params, section, CONFIG)
    while not is_past:
        stationary, streamed, diagonal = sides_of(index, scheduler, params)
        row = tile * ROWS * CONFIG.consumers
        if not params.is_varlen or row < stationary.length:
            steps = _post(smem, scheduler, params, (work, index, row, diagonal), stationary, streamed, CONFIG)
            _load_stationary(smem, sources[0], work, stationary.origin, row, CONFIG.consumers)
            for head in range(params.heads):
                of_terms = (index[0] + head, index[1], index[2], gl.cast(0, gl.int32))
                origin = streamed.origin
                of_rows = (origin[0], origin[1] + head, origin[2], origin[3]) if params.is_varlen else of_terms
                for passed in range(steps[0] * CONFIG.step, steps[1] * CONFIG.step, CONFIG.step):
                    at = position_of(params, passed, CONFIG)
                    coord = of_rows, of_terms, streamed.first_vector, row, at, steps[2]
                    _load_step(smem, sources, turn, coord, scheduler.by_key, CONFIG.consumers)
                    turn += 1
            work += 1
        number = gl.num_programs(0) + gl.atomic_add(scheduler.counters + scheduler.counter, 1, sem="relaxed")
        index, tile, is_past = work_tile_of(number, scheduler, params, section, CONFIG)
    post_work(smem.queue, work, MATRICES, (0,), CONFIG.consumers)
    wait_until_free(work + 1, CONFIG.consumers)  # or the last work tile's barrier would be left half met


@gluon.jit
def _consume(
    consume: gl.constexpr,
    smem: SharedStorage,
    results: gl.tuple,
    params: ConsumerParams,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    consume(smem, results, params, CONSUMER, CONFIG)


@gluon.constexpr_function
def _bytes_of(descriptors: Any, copies: int) -> int:
    return copies * sum(own.block_type.nbytes for own in descriptors)


@gluon.jit
def _buffer(source: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [SLOTS, 1, SHAPE[1], 1, SHAPE[3], SHAPE[4]], source.layout)


@gluon.jit
def _given(first: tma.tensor_descriptor, second: tma.tensor_descriptor) -> gl.tuple:
    if first is None:
        return ()
    elif second is None:
        return (first,)
    else:
        return first, second


def _name(specialization: Any) -> str:
    """What a profiler shows."""
    return kernel_name(specialization.constants["consume"].__name__)


@gluon.jit(do_not_specialize=["section"], repr=_name)
def pullback_attn_sm90(
    first_stationary: tma.tensor_descriptor,
    second_stationary: tma.tensor_descriptor,
    first_streamed: tma.tensor_descriptor,
    second_streamed: tma.tensor_descriptor,
    first_cleaned: tma.tensor_descriptor,
    second_cleaned: tma.tensor_descriptor,
    terms: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    first_result: tma.tensor_descriptor,
    second_result: tma.tensor_descriptor,
    scheduler: SchedulerParams,
    consumer_params: ConsumerParams,  # Triton's launcher keeps the name `params` for itself
    section: gl.tensor,
    consume: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Descriptors cannot be launched in a tuple."""
    CONSUMERS: gl.constexpr = CONFIG.consumers
    STAGES: gl.constexpr = CONFIG.stages
    stationary, streamed, results = (
        _given(first_stationary, second_stationary),
        (first_streamed, second_streamed),
        _given(first_result, second_result),
    )
    smem = SharedStorage(
        allocate_queue(),
        allocate_pipeline(CONFIG.stationary_stages, CONSUMERS),
        allocate_pipeline(STAGES, CONSUMERS),
        [_buffer(own, CONFIG.stationary_stages * CONSUMERS) for own in stationary],
        [_buffer(own, STAGES) for own in streamed],
        [_buffer(own, STAGES * (3 if scheduler.by_key else 1)) for own in _given(terms, None)],
        [_buffer(own, STAGES * CONSUMERS) for own in _given(bias, None)],
    )
    fence_async_shared()
    sources = stationary, streamed, _given(first_cleaned, second_cleaned), _given(terms, None), _given(bias, None)
    # Spelt out, because a tuple of partitions cannot be built in a loop.
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_produce, (smem, sources, scheduler, consumer_params, section, CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(0), CONFIG)),
            ],
            [4],
            [232],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_produce, (smem, sources, scheduler, consumer_params, section, CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(0), CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(1), CONFIG)),
            ],
            [4, 4],
            [232, 232],
        )
    else:
        gl.warp_specialize(
            [
                (_produce, (smem, sources, scheduler, consumer_params, section, CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(0), CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(1), CONFIG)),
                (_consume, (consume, smem, results, consumer_params, gl.constexpr(2), CONFIG)),
            ],
            [4, 4, 4],
            [160, 160, 160],
        )
