"""Shared memory, and the two pipelines of mbarriers through which the producer hands it to the consumers.

stationary   each consumer's 64 rows of a work tile. Its results take their place, and are copied out from there
streamed     for each step: two tiles of rows, vectors of terms, and each consumer's tile of the bias
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pullback.device_lib.matrices import unravel


class Pipeline(NamedTuple):
    full: Any
    empty: Any


class SharedStorage(NamedTuple):
    queue: Any  # see scheduler.py
    stationary: Pipeline
    streamed: Pipeline
    stationary_tiles: gl.tuple
    streamed_tiles: gl.tuple
    terms: gl.tuple  # () or one buffer, as is the next
    bias: gl.tuple


@gluon.jit
def allocate_pipeline(DEPTH: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=CONSUMERS)
    return Pipeline(full, empty)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, turn: gl.tensor, FIRST_PHASE: gl.constexpr) -> gl.tensor:
    DEPTH: gl.constexpr = barriers.shape[0]
    digits, lap = unravel(turn, (DEPTH,))
    mbarrier.wait(barriers.index(digits[0]), (lap + FIRST_PHASE) & 1)
    return digits[0]


@gluon.jit
def producer_acquire(pipeline: Pipeline, turn: gl.tensor) -> gl.tensor:
    """The slot of that turn, once all consumers have released it."""
    return _wait(pipeline.empty, turn, 1)


@gluon.jit
def consumer_wait(pipeline: Pipeline, turn: gl.tensor) -> gl.tensor:
    """The slot of that turn, once the producer has filled it."""
    return _wait(pipeline.full, turn, 0)


@gluon.jit
def consumer_release(pipeline: Pipeline, slot: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(slot))


@gluon.jit
def pass_over(pipeline: Pipeline, turn: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Steps that only other consumers need. Returns the next turn."""
    for passed in range(count):
        consumer_release(pipeline, consumer_wait(pipeline, turn + passed))
    return turn + count
