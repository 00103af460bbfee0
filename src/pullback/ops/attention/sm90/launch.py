"""The sm90 kernel's launches for each pass, and their TMA descriptors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from pullback.device_lib.matrices import BROADCAST, Matrices
from pullback.ops.attention.call import Gradients, Outputs, is_pair_term, varies
from pullback.ops.attention.common.bias_gradients import reduce_into, sort_bias_gradients
from pullback.ops.attention.common.bias_layout import new_sums, unstage
from pullback.ops.attention.common.params import Kernel, Problem, Setup
from pullback.ops.attention.common.softmax import Saved
from pullback.ops.attention.sm90 import consumers
from pullback.ops.attention.sm90.hazards import refuse_hazards
from pullback.ops.attention.sm90.heuristics import (
    ROWS,
    SECTION_BYTES,
    are_apart,
    can_copy,
    three_axes,
    width_of,
)
from pullback.ops.attention.sm90.kernel import pullback_attn_sm90
from pullback.ops.attention.sm90.params import ConsumerParams, SchedulerParams
from pullback.ops.attention.sm90.preprocess import Keys, preprocess_keys, preprocess_rows
from pullback.ops.attention.sm90.selection import Lists, lists_of, long_first
from pullback.ops.attention.sm90.tuned import Config
from pullback.ops.attention.sm90.varlen import ragged_axes
from pullback.runtime.device import current_gpu
from pullback.runtime.launch import Descriptor, launch
from pullback.runtime.plan import fixed, opaque
from pullback.runtime.sizes import ceil_div, round_up
from pullback.runtime.symbols import calculated


class Operands(NamedTuple):
    stationary: Sequence[Tensor]
    streamed: Sequence[Tensor]
    results: Sequence[Tensor]
    terms: Tensor | None  # one vector, or three, for each streamed tile
    vectors: Tensor | None  # see ConsumerParams
    bias: Tensor | None
    sums: Matrices | None = None  # a stack of copies for a pair bias
    dbias: Tensor | None = None  # in place of those, if no matrix shares it


def forward(setup: Setup, outputs: Outputs, config: Config) -> None:
    call, (problem, bias) = setup.call, _split_biases(setup)
    keys = preprocess_keys(problem, setup, config.matrices, config.step)
    operands = Operands([call.q], [call.k, call.v], [outputs.out], keys.terms, outputs.statistics, bias)
    launch_pass("fwd", operands, keys, setup, config)


def backward(setup: Setup, saved: Saved, gradients: Gradients, dq_config: Config, dkdv_config: Config) -> None:
    call, dout, dbiases = setup.call, saved.dout.pointer, sort_bias_gradients(gradients.biases, setup)
    key_sums = (
        setup.buffer((*call.shape[:-2], 1, call.shape[-1]), torch.float32, zeroed=True) if dbiases.by_key else None
    )
    problem, bias = _split_biases(setup)
    # The edges of the larger batch group hold for the smaller too.
    matrices = max(dq_config.matrices, dkdv_config.matrices)
    # To skip the padding, a stored gradient would have to be zeroed first, which costs more.
    keys = preprocess_keys(problem, setup, matrices, dq_config.step, skips_padding=not dbiases.stored)
    lse_delta = preprocess_rows(problem, saved, keys, setup)

    sums = new_sums(dbiases.atomic[0], setup, zeroed=True) if dbiases.atomic else None
    stored = next(iter(dbiases.stored), None)
    if stored is not None and call.has_window:
        stored.zero_()  # some tiles are skipped
    operands = Operands(
        [call.q, dout], [call.k, call.v], [gradients.q], keys.terms, lse_delta, bias, sums and sums.stack, stored
    )
    launch_pass("bwd_dq", operands, keys, setup, dq_config)
    if sums is not None:
        unstage(sums, dbiases.atomic[0], setup)
    by_key = None if key_sums is None else setup.axes.matrices(key_sums)
    operands = Operands(
        [call.k, call.v], [call.q, dout], [gradients.k, gradients.v], lse_delta, keys.terms, bias, by_key
    )
    if are_apart(call):
        of_dv = operands._replace(stationary=[call.k], results=[gradients.v], sums=None)
        launch_pass("bwd_dkdv", of_dv, keys, setup, dkdv_config)
        operands = operands._replace(results=[gradients.k])
    launch_pass("bwd_dkdv", operands, keys, setup, dkdv_config)
    for dbias in dbiases.by_key:
        opaque(reduce_into, dbias, key_sums, call)


def launch_pass(kernel: Kernel, operands: Operands, keys: Keys, setup: Setup, config: Config) -> None:
    call, by_key, step = setup.call, kernel == "bwd_dkdv", config.step
    scheduler, params = _describe(operands, keys, lists_of(call, step, by_key), setup, by_key)

    def pair(tensors: Sequence[Tensor], rows: int) -> list[Any]:
        box = config.matrices, rows, width_of(call.q.shape[-1])
        return [_descriptor(own, box, setup, call.is_varlen) for own in (*tensors, None, None)[:2]]

    of_bias, results = (1, step, ROWS) if by_key else (1, ROWS, step), pair(operands.results, ROWS)
    descriptors = (
        *pair(operands.stationary, ROWS),
        *pair(operands.streamed, step),
        *pair(() if by_key else keys.cleaned, step),
        _descriptor(operands.terms, (config.matrices, 1, step), setup),
        _descriptor(operands.bias, of_bias, setup),
        results[0],
        results[1] or _descriptor(operands.dbias, of_bias, setup),
    )
    first, inner, last = scheduler.sizes
    work_tiles = ceil_div(params.length, ROWS * config.consumers) * first * ceil_div(inner, config.matrices) * last
    # Batch groups whose streamed rows L2 can hold together.
    streamed_bytes = 2 * scheduler.length * call.q.shape[-1] * call.q.itemsize * config.matrices * params.heads
    section = calculated(max, SECTION_BYTES // streamed_bytes, 1) * (1 if by_key else setup.axes.sizes[0])
    arguments = (*descriptors, scheduler, params, calculated(min, section, 64), getattr(consumers, kernel), config)
    # Every thread starts with an equal share of the registers, and the producer then gives most of its own away.
    registers = 2**16 // (128 * (1 + config.consumers) * config.programs) // 8 * 8
    programs = calculated(min, work_tiles, current_gpu().sms * config.programs)
    launch(pullback_attn_sm90, programs, *arguments, check=refuse_hazards, num_warps=4, maxnreg=registers)


def _chosen(values: Sequence[Any], setup: Setup, otherwise: Any) -> tuple[Any, ...]:
    return tuple(otherwise if axis is None else values[axis] for axis in three_axes(setup.axes.sizes))


def _strides(matrices: Matrices | None, setup: Setup) -> tuple[int, ...]:
    """Along the three axes, in elements."""
    if matrices is None:
        return 0, 0, 0
    batch = _chosen(matrices.batch[-len(setup.axes.sizes) :], setup, BROADCAST)
    return tuple(0 if step is BROADCAST else step // matrices.itemsize.value for step in batch)


def _by_work_tile(tensor: Tensor | None, setup: Setup) -> Matrices | None:
    """Along the three axes."""
    matrices = None if tensor is None else setup.axes.matrices(tensor)
    return matrices and matrices._replace(batch=_chosen(matrices.batch, setup, BROADCAST))


def _descriptor(
    tensor: Tensor | None, box: tuple[int, int, int], setup: Setup, is_ragged: bool = False
) -> Descriptor | None:
    """`box` is the matrices, rows and columns of one copy. A stride of 0 broadcasts here too."""
    if tensor is None:
        return None
    if is_ragged:
        shape, strides = ragged_axes(tensor)
    else:
        shape = [*_chosen(setup.axes.sizes, setup, 1), *tensor.shape[-2:]]
        strides = [*_strides(setup.axes.matrices(tensor), setup), tensor.stride(-2) * (tensor.shape[-2] > 1), 1]
    swizzle = min(box[2] * tensor.itemsize, 128) if box[1] > 1 else 0
    layout, block = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, rank=5), [1, box[0], 1, *box[1:]]
    return Descriptor(tensor, shape, strides, block, layout)


def _describe(
    operands: Operands, keys: Keys, lists: Lists, setup: Setup, by_key: bool
) -> tuple[SchedulerParams, ConsumerParams]:
    call, axes, vectors, sums = setup.call, setup.axes, operands.vectors, operands.sums
    (stationary, streamed), (low, high), heads = call.shape[-2:], setup.window, 1
    bounds: tuple[Any, ...] = (
        (call.cu_seqlens_q, call.q.shape[-2], call.cu_seqlens_k, call.k.shape[-2]) if call.is_varlen else ()
    )
    if by_key:
        stationary, streamed, heads, bounds = streamed, stationary, axes.sizes[0], bounds[2:] + bounds[:2]
        low, high = (None if side is None else -side for side in (high, low))
    vector_strides = _strides(None if vectors is None else axes.matrices(vectors), setup)
    sum_strides, copies, between_copies, within = _strides(sums, setup), 1, 0, 0
    if sums is not None and by_key:
        within = sum_strides[0]
    elif sums is not None:
        copies, between_copies, within = len(sums.pointer), sums.pointer.stride(0), sums.pointer.stride(-2)
    first, inner, last = _chosen(axes.sizes, setup, 1)
    sizes, order = (first // heads, inner, last), None
    if by_key and lists.records is not None:
        order = opaque(long_first, lists.records, fixed(sizes), _strides(axes.matrices(lists.records), setup))
    scheduler = SchedulerParams(
        counters=keys.counters,
        sizes=sizes,
        length=streamed,
        edges=_by_work_tile(keys.edges, setup),
        records=_by_work_tile(lists.records, setup),
        order=order,
        vector_strides=vector_strides,
        sum_strides=(*sum_strides, between_copies),
        bounds=bounds,
        counter=gl.constexpr(len(operands.stationary) if by_key else 0),
        top_left=gl.constexpr(call.top_left),
        copies=gl.constexpr(copies),
        by_key=gl.constexpr(by_key),
    )
    params = ConsumerParams(
        scale=call.scale,
        length=stationary,
        low=low,
        high=high,
        heads=heads,
        vectors=vectors,
        vector_steps=(vector_strides[1], 0 if vectors is None else vectors.stride(-2)),
        sums=sums and sums.pointer,
        sum_steps=(sum_strides[1], within),
        dropout=setup.dropout,
        entries=lists.entries,
        rngs=() if call.seed is None else _chosen(axes.counting(), setup, BROADCAST),
        has_key_bias=gl.constexpr(len(call.biases) > (operands.bias is not None)),
        is_varlen=gl.constexpr(call.is_varlen),
        spacing=gl.constexpr(1 if vectors is None else fixed(vectors.stride(-1))),
    )
    return scheduler, params


def _split_biases(setup: Setup) -> tuple[Problem, Tensor | None]:
    """The problem without its pair bias; and that bias, copied if TMA cannot read it in place."""
    call = setup.call
    others = [own for own in call.biases if not is_pair_term(own)]
    problem = setup._replace(call=call._replace(biases=others)).problem([])
    bias = next(filter(is_pair_term, call.biases), None)
    if bias is None or can_copy(bias):
        return problem, bias
    batch = [bias.shape[axis] if varies(bias, axis) else 1 for axis in range(-bias.ndim, -2)]
    padded = setup.buffer((*batch, bias.shape[-2], round_up(bias.shape[-1], 8)), bias.dtype)
    opaque(_pad_into, padded, bias)
    return problem, padded


def _pad_into(padded: Tensor, bias: Tensor) -> None:
    """Whatever the padding holds, it lies under keys that are hidden."""
    torch.narrow(padded, -1, 0, bias.shape[-1]).copy_(bias[tuple(map(slice, padded.shape))])
