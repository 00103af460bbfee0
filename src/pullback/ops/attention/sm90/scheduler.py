"""The ring of notes, in which the producer tells its consumers each job.

Threads write these, where bulk copies fill the other rings. So every thread takes part in a handover, through the
processor's numbered barriers. Gluon's mbarriers have one thread speak for the rest, which racecheck cannot follow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.ops.attention.sm90.hazards import FIRST_OWN_BARRIER, OWN_MARK

# The index has three fields. MATRICES counts those from it on, and is 0 after the last job. VECTORS and SUMS are
# offsets into those of a `Scoring`.
INDEX, MATRICES, ROW, START, END, EDGE, VECTORS, SUMS, FIELDS = map(gl.constexpr, (0, *range(3, 11)))
SLOTS = gl.constexpr(2)
# Each slot has a barrier that frees it, and one for each consumer that says it is posted.
FREED, POSTED = gl.constexpr(FIRST_OWN_BARRIER), gl.constexpr(FIRST_OWN_BARRIER + SLOTS.value)
SYNC, ARRIVE = (gl.constexpr(f"bar.{kind} $1, $2; {OWN_MARK}") for kind in ("sync", "arrive"))


@gluon.jit
def allocate_notes() -> gl.shared_memory_descriptor:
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
def post_note(
    notes: gl.shared_memory_descriptor, turn: gl.tensor, FIRST: gl.constexpr, values: gl.tuple, CONSUMERS: gl.constexpr
) -> None:
    wait_until_free(turn, CONSUMERS)
    slot = turn & (SLOTS - 1)
    for n in gl.static_range(len(values)):
        value = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [4], [0])) + gl.cast(values[n], gl.int32)
        notes.index(slot * FIELDS + FIRST + n).store(value)
    for consumer in gl.static_range(CONSUMERS):
        _meet(POSTED + SLOTS * consumer + slot, 2, False)


@gluon.jit
def take_note(turn: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """The slot of that turn, once the producer has posted it."""
    slot = turn & (SLOTS - 1)
    _meet(POSTED + SLOTS * CONSUMER + slot, 2, True)
    return slot


@gluon.jit
def noted(notes: gl.shared_memory_descriptor, slot: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.max(notes.index(slot * FIELDS + FIELD).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def free_note(slot: gl.tensor, CONSUMERS: gl.constexpr) -> None:
    _meet(FREED + slot, 1 + CONSUMERS, False)
