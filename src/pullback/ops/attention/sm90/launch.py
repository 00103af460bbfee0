"""Describe a call's tensors to the Hopper kernel, and launch it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl

from pullback.device_lib.matrices import BROADCAST, Matrices
from pullback.ops.attention.common.params import Setup
from pullback.ops.attention.sm90 import consumers
from pullback.ops.attention.sm90.hazards import refuse_hazards
from pullback.ops.attention.sm90.heuristics import ROWS, SECTION_BYTES, Tiles, three_axes, width_of
from pullback.ops.attention.sm90.kernel import Schedule, Scoring, hopper_kernel
from pullback.ops.attention.sm90.preprocess import Keys
from pullback.ops.attention.triton.heuristics import Kernel
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import Descriptor, launch
from pullback.runtime.sizes import ceil_div
from pullback.runtime.symbols import calculated


class Operands(NamedTuple):
    stationary: Sequence[Tensor]
    streamed: Sequence[Tensor]
    results: Sequence[Tensor]
    terms: Tensor | None  # one vector, or three, for each walked tile
    vectors: Tensor | None  # see Scoring
    bias: Tensor | None
    sums: Matrices | None = None  # a stack of copies for a pair bias


def launch_pass(kernel: Kernel, operands: Operands, keys: Keys, setup: Setup, tiles: Tiles) -> None:
    call, by_key, step = setup.call, kernel == "keys", tiles.step
    schedule, scoring = _describe(operands, keys, setup, by_key)

    def pair(tensors: Sequence[Tensor], rows: int) -> list[Any]:
        box = tiles.matrices, rows, width_of(call.q.shape[-1])
        return [_descriptor(own, box, setup) for own in (*tensors, None, None)[:2]]

    descriptors = (
        *pair(operands.stationary, ROWS),
        *pair(operands.streamed, step),
        *pair(() if by_key else keys.cleaned, step),
        _descriptor(operands.terms, (tiles.matrices, 1, step), setup),
        _descriptor(operands.bias, (1, step, ROWS) if by_key else (1, ROWS, step), setup),
        *pair(operands.results, ROWS),
    )
    first, inner, last = schedule.sizes
    jobs = ceil_div(scoring.length, ROWS * tiles.consumers) * first * ceil_div(inner, tiles.matrices) * last
    # Bundles whose walked rows L2 can hold together.
    walked_bytes = 2 * schedule.length * call.q.shape[-1] * call.q.itemsize * tiles.matrices * scoring.heads
    section = calculated(max, SECTION_BYTES // walked_bytes, 1) * (1 if by_key else setup.axes.sizes[0])
    arguments = (*descriptors, schedule, scoring, calculated(min, section, 64), getattr(consumers, kernel), tiles)
    # Every thread starts with an equal share of the registers, and the producer then gives most of its own away.
    registers = 2**16 // (128 * (1 + tiles.consumers)) // 8 * 8
    programs = calculated(min, jobs, current_gpu().sms)
    launch(hopper_kernel, programs, *arguments, check=refuse_hazards, num_warps=4, maxnreg=registers)


def _chosen(values: Sequence[Any], setup: Setup, otherwise: Any) -> tuple[Any, ...]:
    return tuple(otherwise if axis is None else values[axis] for axis in three_axes(setup.axes.sizes))


def _strides(matrices: Matrices | None, setup: Setup) -> tuple[int, ...]:
    """Along the three axes, in elements."""
    if matrices is None:
        return 0, 0, 0
    batch = _chosen(matrices.batch[-len(setup.axes.sizes) :], setup, BROADCAST)
    return tuple(0 if step is BROADCAST else step // matrices.itemsize.value for step in batch)


def _descriptor(tensor: Tensor | None, box: tuple[int, int, int], setup: Setup) -> Descriptor | None:
    """`box` is the matrices, rows and columns of one copy. A stride of 0 broadcasts here too."""
    if tensor is None:
        return None
    shape = [*_chosen(setup.axes.sizes, setup, 1), *tensor.shape[-2:]]
    strides = [*_strides(setup.axes.matrices(tensor), setup), tensor.stride(-2) * (tensor.shape[-2] > 1), 1]
    swizzle = min(box[2] * tensor.itemsize, 128) if box[1] > 1 else 0
    layout, block = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=5), [1, box[0], 1, *box[1:]]
    return Descriptor(tensor, shape, strides, block, layout)


def _describe(operands: Operands, keys: Keys, setup: Setup, by_key: bool) -> tuple[Schedule, Scoring]:
    call, axes, vectors, sums = setup.call, setup.axes, operands.vectors, operands.sums
    (stationary, streamed), (low, high), heads = call.shape[-2:], setup.window, 1
    if by_key:
        stationary, streamed, heads = streamed, stationary, axes.sizes[0]
        low, high = (None if side is None else -side for side in (high, low))
    vector_strides = _strides(None if vectors is None else axes.matrices(vectors), setup)
    sum_strides, copies, between_copies, within = _strides(sums, setup), 1, 0, 0
    if sums is not None and by_key:
        within = sum_strides[0]
    elif sums is not None:
        copies, between_copies, within = len(sums.pointer), sums.pointer.stride(0), sums.pointer.stride(-2)
    edges = None if keys.edges is None else axes.matrices(keys.edges)
    first, inner, last = _chosen(axes.sizes, setup, 1)
    schedule = Schedule(
        counters=keys.counters,
        sizes=(first // heads, inner, last),
        length=streamed,
        edges=edges and edges._replace(batch=_chosen(edges.batch, setup, BROADCAST)),
        vector_strides=vector_strides,
        sum_strides=(*sum_strides, between_copies),
        copies=gl.constexpr(copies),
        by_key=gl.constexpr(by_key),
    )
    scoring = Scoring(
        scale=call.scale,
        length=stationary,
        low=low,
        high=high,
        heads=heads,
        vectors=vectors,
        vector_steps=(vector_strides[1], 0 if vectors is None else vectors.stride(-2)),
        sums=sums and sums.pointer,
        sum_steps=(sum_strides[1], within),
        has_key_bias=gl.constexpr(len(call.biases) > (operands.bias is not None)),
    )
    return schedule, scoring
