"""The tile scheduler: the order of work tiles, and the queue in which the producer posts each to its consumers.

A work tile is a tile of stationary rows in each matrix of a batch group, and a range of steps along the streamed axis.
Producers draw their numbers from an atomic counter.

Threads write the queue, whereas TMA fills the pipelines. So every thread takes part in its handovers, through the SM's
named barriers. Gluon's mbarriers have one thread arrive for the rest, which racecheck cannot follow.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.device_lib.matrices import unravel
from pullback.ops.attention.sm90.hazards import FIRST_OWN_BARRIER, OWN_MARK
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams, SchedulerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage, consumer_wait

# The index has three fields. MATRICES counts those from it on, and is 0 after the last work tile. VECTORS and SUMS
# are offsets into those of `ConsumerParams`. SUBTRACTS says that some row's max is unfolded; see preprocess.py.
INDEX, MATRICES, ROW, START, END, EDGE, VECTORS, SUMS, SUBTRACTS = map(gl.constexpr, (0, *range(3, 11)))
# Only a varlen call has the first two, and its index is that of varlen.py.
LENGTH, DIAGONAL, FIELDS = map(gl.constexpr, range(11, 14))
SLOTS = gl.constexpr(2)
# Each slot has a barrier that frees it, and one for each consumer that says it is posted.
FREED, POSTED = gl.constexpr(FIRST_OWN_BARRIER), gl.constexpr(FIRST_OWN_BARRIER + SLOTS.value)
SYNC, ARRIVE = (gl.constexpr(f"bar.{kind} $1, $2; {OWN_MARK}") for kind in ("sync", "arrive"))


class WorkTile(NamedTuple):
    """One consumer's share of it."""

    queue_slot: gl.tensor  # the slots
    stationary: gl.tensor
    row: gl.tensor
    aligned: gl.tensor  # the streamed position from which that row's window counts
    start: gl.tensor
    end: gl.tensor
    before: gl.tensor  # the work tile's steps that it does not need
    after: gl.tensor


@gluon.jit
def work_tile_of(
    number: gl.tensor, scheduler: SchedulerParams, params: ConsumerParams, section: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    """Its index and its tile, and whether there is no such work tile."""
    tiles, batch_groups = gl.cdiv(params.length, ROWS * CONFIG.consumers), gl.cdiv(scheduler.sizes[1], CONFIG.matrices)
    count = scheduler.sizes[0] * batch_groups * scheduler.sizes[2]
    is_past = number >= count * tiles
    if scheduler.order is not None:
        number = gl.load(scheduler.order + gl.where(is_past, 0, number))
    if params.entries is not None or (params.low is None and params.high is None):
        digits, batch_group = unravel(number, (tiles,))
        tile = digits[0]
    else:
        # Mainloops differ. Within a section that L2 can hold, the longest start first, so the last are short.
        within, passed = unravel(number, (section * tiles,))
        digits, tile = unravel(within[0], (gl.maximum(gl.minimum(count - passed * section, section), 1),))
        batch_group, tile = passed * section + digits[0], tile if scheduler.by_key else tiles - 1 - tile
    digits, last = unravel(batch_group, (scheduler.sizes[0], batch_groups))
    return (digits[0], digits[1] * CONFIG.matrices, last), tile, is_past


@gluon.jit
def steps_in_window(
    params: ConsumerParams, first: gl.tensor, last: gl.tensor, start: gl.tensor, end: gl.tensor, STEP: gl.constexpr
) -> gl.tuple:
    """Those from `start` to `end` that the stationary rows need, which are aligned with `first` to `last`."""
    if params.entries is None and params.low is not None:
        start = gl.minimum(gl.maximum(start, gl.maximum(first + params.low, 0) // STEP), end)
    if params.entries is None and params.high is not None:
        end = gl.maximum(gl.minimum(end, gl.cdiv(gl.maximum(last + params.high + 1, 0), STEP)), start)
    return start, end


@gluon.jit
def allocate_queue() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [SLOTS * FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _meet(barrier: gl.tensor, WARPGROUPS: gl.constexpr, WAITS: gl.constexpr) -> None:
    code: gl.constexpr = SYNC if WAITS else ARRIVE
    gl.inline_asm_elementwise(code, "=r,r,n", [barrier, 128 * WARPGROUPS], gl.int32, is_pure=False, pack=1)


@gluon.jit
def wait_until_free(turn: gl.tensor, CONSUMERS: gl.constexpr) -> None:
    if turn >= SLOTS:
        _meet(FREED + (turn & (SLOTS - 1)), 1 + CONSUMERS, True)


@gluon.jit
def post_work(
    queue: gl.shared_memory_descriptor, turn: gl.tensor, FIRST: gl.constexpr, values: gl.tuple, CONSUMERS: gl.constexpr
) -> None:
    wait_until_free(turn, CONSUMERS)
    slot = turn & (SLOTS - 1)
    for n in gl.static_range(len(values)):
        value = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [4], [0])) + gl.cast(values[n], gl.int32)
        queue.index(slot * FIELDS + FIRST + n).store(value)
    for consumer in gl.static_range(CONSUMERS):
        _meet(POSTED + SLOTS * consumer + slot, 2, False)


@gluon.jit
def take_work(turn: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """The slot of that turn, once the producer has posted it."""
    slot = turn & (SLOTS - 1)
    _meet(POSTED + SLOTS * CONSUMER + slot, 2, True)
    return slot


@gluon.jit
def queued(queue: gl.shared_memory_descriptor, slot: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.max(queue.index(slot * FIELDS + FIELD).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def length_of(smem: SharedStorage, params: ConsumerParams, queue_slot: gl.tensor) -> gl.tensor:
    """Of the stationary axis."""
    return queued(smem.queue, queue_slot, LENGTH) if params.is_varlen else params.length


@gluon.jit
def free_work(slot: gl.tensor, CONSUMERS: gl.constexpr) -> None:
    _meet(FREED + slot, 1 + CONSUMERS, False)


@gluon.jit
def open_work_tile(
    smem: SharedStorage,
    params: ConsumerParams,
    queue_slot: gl.tensor,
    turn: gl.tensor,
    CONSUMER: gl.constexpr,
    STEP: gl.constexpr,
) -> WorkTile:
    row = queued(smem.queue, queue_slot, ROW) + CONSUMER * ROWS
    first, last = queued(smem.queue, queue_slot, START), queued(smem.queue, queue_slot, END)
    aligned = row + queued(smem.queue, queue_slot, DIAGONAL) if params.is_varlen else row
    needed = gl.where(row < length_of(smem, params, queue_slot), last, first)
    start, end = steps_in_window(params, aligned, aligned + ROWS - 1, first, needed, STEP)
    slot = consumer_wait(smem.stationary, turn)
    return WorkTile(queue_slot, slot, row, aligned, start, end, start - first, last - end)
