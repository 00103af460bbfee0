"""The one Hopper kernel: a producer that copies tiles into shared memory, and consumers that compute.

Each processor runs one program to the end. Its producer draws *jobs* from a counter. A job is a tile of *owned* rows in
a few matrices, 64 for each consumer, and a range of steps along the *walked* axis. Three rings carry them:

    notes    the job, as the fields in notes.py
    owned    each consumer's rows. Its results take their place, and are copied out from there
    walked   for each step: two tiles of rows, vectors of terms, and each consumer's tile of the bias

A consumer is one warpgroup. They wait for the rings and never for each other, so one's exponentials overlap another's
products, and the next job's loads overlap this one's end.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from pullback.device_lib.matrices import Matrices, offset_of, row_pointers, unravel
from pullback.ops.attention.sm90.heuristics import ROWS as _ROWS
from pullback.ops.attention.sm90.scheduler import INDEX, MATRICES, allocate_notes, post_note, wait_until_free
from pullback.runtime._triton_compat import first_of

ROWS = gl.constexpr(_ROWS)
async_load = first_of(tma, "async_load", "async_copy_global_to_shared")


class Scoring(NamedTuple):
    """All that a consumer knows besides its rings. Each field costs it registers."""

    scale: float
    length: int  # of the owned axis
    low: int | None  # the band keeps walked - owned from here
    high: int | None  # to here
    heads: int  # that a job walks in turn
    vectors: Any  # a few numbers for each owned row: the statistics, the row terms or the key terms
    vector_steps: tuple[int, int]  # to the next matrix, and to a row's next number
    sums: Any  # for the gradient of a bias
    sum_steps: tuple[int, int]  # to the next matrix; and to the next strip, or head
    has_key_bias: gl.constexpr


class Schedule(NamedTuple):
    counters: Any
    sizes: tuple[int, int, int]  # of a job's index; its matrices lie along the second
    length: int  # of the walked axis
    edges: Matrices | None  # see prepare.py
    vector_strides: tuple[int, ...]
    sum_strides: tuple[int, ...]  # the last is from copy to copy
    copies: gl.constexpr
    by_key: gl.constexpr


class Ring(NamedTuple):
    full: Any
    empty: Any


class Pipes(NamedTuple):
    notes: Any
    stationary: Ring
    streamed: Ring
    owned_tiles: gl.tuple
    walked_tiles: gl.tuple
    terms: gl.tuple  # () or one buffer, as is the next
    bias: gl.tuple


@gluon.jit
def _ring(DEPTH: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=CONSUMERS)
    return Ring(full, empty)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, turn: gl.tensor, FIRST_PHASE: gl.constexpr) -> gl.tensor:
    DEPTH: gl.constexpr = barriers.shape[0]
    digits, lap = unravel(turn, (DEPTH,))
    mbarrier.wait(barriers.index(digits[0]), (lap + FIRST_PHASE) & 1)
    return digits[0]


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """The slot of that turn, once the producer has filled it."""
    return _wait(ring.full, turn, 0)


@gluon.jit
def release(ring: Ring, slot: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot))


@gluon.jit
def pass_over(ring: Ring, turn: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Steps that only other consumers need. Returns the next turn."""
    for passed in range(count):
        release(ring, acquire(ring, turn + passed))
    return turn + count


@gluon.jit
def steps_in_band(
    scoring: Scoring, first: gl.tensor, last: gl.tensor, start: gl.tensor, end: gl.tensor, STEP: gl.constexpr
) -> gl.tuple:
    """Those from `start` to `end` that the owned rows from `first` to `last` need."""
    if scoring.low is not None:
        start = gl.minimum(gl.maximum(start, gl.maximum(first + scoring.low, 0) // STEP), end)
    if scoring.high is not None:
        end = gl.maximum(gl.minimum(end, gl.cdiv(gl.maximum(last + scoring.high + 1, 0), STEP)), start)
    return start, end


@gluon.jit
def _copy_in(
    source: tma.tensor_descriptor,
    index: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """Whatever lies outside the tensor arrives as zeros."""
    async_load(source, [index[0], index[1], index[2], row, column], barrier, target)


@gluon.jit
def _copy_owned(
    pipes: Pipes, stationary: gl.tuple, job: gl.tensor, index: gl.tuple, row: gl.tensor, CONSUMERS: gl.constexpr
) -> None:
    slot = _wait(pipes.stationary.empty, job, 1)
    barrier = pipes.stationary.full.index(slot)
    mbarrier.expect(barrier, len(stationary) * CONSUMERS * stationary[0].block_type.nbytes)
    for n in gl.static_range(len(stationary)):
        for consumer in gl.static_range(CONSUMERS):
            target = pipes.owned_tiles[n].index(slot * CONSUMERS + consumer)
            _copy_in(stationary[n], index, row + consumer * ROWS, 0, barrier, target)


@gluon.jit
def _copy_step(
    pipes: Pipes, sources: gl.tuple, turn: gl.tensor, place: gl.tuple, BY_KEY: gl.constexpr, CONSUMERS: gl.constexpr
) -> None:
    _, streamed, cleaned, terms, bias = sources
    index, row, at, edge = place
    TERMS: gl.constexpr = len(terms) * (3 if BY_KEY else 1)
    slot = _wait(pipes.streamed.empty, turn, 1)
    barrier = pipes.streamed.full.index(slot)
    mbarrier.expect(barrier, _bytes_of(streamed, 1) + _bytes_of(terms, TERMS) + _bytes_of(bias, CONSUMERS))
    if len(cleaned) > 0 and at + streamed[0].block_type.shape[3] > edge:
        for n in gl.static_range(2):
            _copy_in(cleaned[n], index, at, 0, barrier, pipes.walked_tiles[n].index(slot))
    else:
        for n in gl.static_range(2):
            _copy_in(streamed[n], index, at, 0, barrier, pipes.walked_tiles[n].index(slot))
    for n in gl.static_range(TERMS):
        _copy_in(terms[0], index, n, at, barrier, pipes.terms[0].index(slot * TERMS + n))
    for consumer in gl.static_range(len(bias) * CONSUMERS):
        first, target = row + consumer * ROWS, pipes.bias[0].index(slot * CONSUMERS + consumer)
        _copy_in(bias[0], index, at if BY_KEY else first, first if BY_KEY else at, barrier, target)


@gluon.jit
def _job_of(
    number: gl.tensor, schedule: Schedule, scoring: Scoring, section: gl.tensor, TILES: gl.constexpr
) -> gl.tuple:
    """Its index and its tile, and whether there is no such job."""
    tiles, bundles = gl.cdiv(scoring.length, ROWS * TILES.consumers), gl.cdiv(schedule.sizes[1], TILES.matrices)
    count = schedule.sizes[0] * bundles * schedule.sizes[2]
    is_past = number >= count * tiles
    if scoring.low is None and scoring.high is None:
        digits, bundle = unravel(number, (tiles,))
        tile = digits[0]
    else:
        # Walks differ. Within a section that L2 can hold, the longest start first, so the last jobs are short.
        within, passed = unravel(number, (section * tiles,))
        digits, tile = unravel(within[0], (gl.maximum(gl.minimum(count - passed * section, section), 1),))
        bundle, tile = passed * section + digits[0], tile if schedule.by_key else tiles - 1 - tile
    digits, last = unravel(bundle, (schedule.sizes[0], bundles))
    return (digits[0], digits[1] * TILES.matrices, last), tile, is_past


@gluon.jit
def _produce(
    pipes: Pipes, sources: gl.tuple, schedule: Schedule, scoring: Scoring, section: gl.tensor, TILES: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = TILES.consumers
    STEP: gl.constexpr = TILES.step
    job, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    index, tile, is_past = _job_of(gl.program_id(0), schedule, scoring, section, TILES)
    while not is_past:
        row, edge, end = tile * ROWS * CONSUMERS, gl.cast(2**30, gl.int32), gl.cast(schedule.length, gl.int32)
        if schedule.edges is not None:
            edge = gl.load(row_pointers(schedule.edges, index, 0, 0))
            past_kept = gl.load(row_pointers(schedule.edges, index, 0, 1))
            end = gl.where(row < past_kept, end, 0) if schedule.by_key else past_kept
        start, end = steps_in_band(scoring, row, row + ROWS * CONSUMERS - 1, 0, gl.cdiv(end, STEP), STEP)
        copy = index[1] // TILES.matrices % schedule.copies
        offsets = offset_of(index, schedule.vector_strides), offset_of(index + (copy,), schedule.sum_strides)
        fields = index + (schedule.sizes[1] - index[1], row, start, end, edge) + offsets
        post_note(pipes.notes, job, INDEX, fields, TILES.consumers)

        _copy_owned(pipes, sources[0], job, index, row, TILES.consumers)
        for head in range(scoring.heads):
            for at in range(start * STEP, end * STEP, STEP):
                place = (index[0] + head, index[1], index[2]), row, at, edge
                _copy_step(pipes, sources, turn, place, schedule.by_key, TILES.consumers)
                turn += 1
        job += 1
        number = gl.num_programs(0) + gl.atomic_add(schedule.counters + 1 * schedule.by_key, 1, sem="relaxed")
        index, tile, is_past = _job_of(number, schedule, scoring, section, TILES)
    post_note(pipes.notes, job, MATRICES, (0,), TILES.consumers)
    wait_until_free(job + 1, TILES.consumers)  # or the last job's barrier would be left half met


@gluon.jit
def _consume(
    consume: gl.constexpr,
    pipes: Pipes,
    results: gl.tuple,
    scoring: Scoring,
    CONSUMER: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    consume(pipes, results, scoring, CONSUMER, TILES)


@gluon.constexpr_function
def _bytes_of(descriptors: Any, copies: int) -> int:
    return copies * sum(own.block_type.nbytes for own in descriptors)


@gluon.jit
def _buffer(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, 1, SHAPE[1], 1, SHAPE[3], SHAPE[4]], source.layout)


@gluon.jit
def _given(first: tma.tensor_descriptor, second: tma.tensor_descriptor) -> gl.tuple:
    if first is None:
        return ()
    elif second is None:
        return (first,)
    else:
        return first, second


@gluon.jit(do_not_specialize=["section"])
def hopper_kernel(
    first_owned: tma.tensor_descriptor,
    second_owned: tma.tensor_descriptor,
    first_walked: tma.tensor_descriptor,
    second_walked: tma.tensor_descriptor,
    first_cleaned: tma.tensor_descriptor,
    second_cleaned: tma.tensor_descriptor,
    terms: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    first_result: tma.tensor_descriptor,
    second_result: tma.tensor_descriptor,
    schedule: Schedule,
    scoring: Scoring,
    section: gl.tensor,
    consume: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    """Descriptors cannot be launched in a tuple."""
    CONSUMERS: gl.constexpr = TILES.consumers
    STAGES: gl.constexpr = TILES.stages
    stationary, streamed, results = (
        _given(first_owned, second_owned),
        (first_walked, second_walked),
        _given(first_result, second_result),
    )
    pipes = Pipes(
        allocate_notes(),
        _ring(TILES.owned_stages, CONSUMERS),
        _ring(STAGES, CONSUMERS),
        [_buffer(own, TILES.owned_stages * CONSUMERS) for own in stationary],
        [_buffer(own, STAGES) for own in streamed],
        [_buffer(own, STAGES * (3 if schedule.by_key else 1)) for own in _given(terms, None)],
        [_buffer(own, STAGES * CONSUMERS) for own in _given(bias, None)],
    )
    fence_async_shared()
    sources = stationary, streamed, _given(first_cleaned, second_cleaned), _given(terms, None), _given(bias, None)
    # Spelt out, because a tuple of partitions cannot be built in a loop.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_produce, (pipes, sources, schedule, scoring, section, TILES)),
                (_consume, (consume, pipes, results, scoring, gl.constexpr(0), TILES)),
                (_consume, (consume, pipes, results, scoring, gl.constexpr(1), TILES)),
            ],
            [4, 4],
            [232, 232],
        )
    else:
        gl.warp_specialize(
            [
                (_produce, (pipes, sources, schedule, scoring, section, TILES)),
                (_consume, (consume, pipes, results, scoring, gl.constexpr(0), TILES)),
                (_consume, (consume, pipes, results, scoring, gl.constexpr(1), TILES)),
                (_consume, (consume, pipes, results, scoring, gl.constexpr(2), TILES)),
            ],
            [4, 4, 4],
            [160, 160, 160],
        )
