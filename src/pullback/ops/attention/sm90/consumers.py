"""A consumer's mainloop and epilogue, for each of the three kernels. The formulas are those in `triton/`.

WGMMAs are asynchronous, and end in the order that they start. `warpgroup_mma_wait(n, ...)` lets the last n run on, so
one matrix's last WGMMA overlaps the next one's exponentials. What is `pending` includes that WGMMA's operand, whose
registers it still reads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from pullback.device_lib.exponentials import LOG2_E, LOWEST, NEG_INF
from pullback.ops.attention.common.dropout import dropout_gain
from pullback.ops.attention.common.residual import LSE_PARTS, packed_residual
from pullback.ops.attention.common.softmax import dscores_of, online_softmax
from pullback.ops.attention.sm90.dropout import drop, dropout_rngs
from pullback.ops.attention.sm90.mask import mask_keys, mask_window, zero_hidden_keys
from pullback.ops.attention.sm90.mma import (
    along_rows,
    as_operand,
    by_row,
    corner_of,
    epilogue,
    matrix_in,
    row_layout,
    row_sums,
    start_wgmma,
    stationary_tiles,
    term_in,
    thread_sums,
    zeros,
)
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage, consumer_release, consumer_wait, pass_over
from pullback.ops.attention.sm90.scheduler import (
    EDGE,
    MATRICES,
    SUBTRACTS,
    SUMS,
    VECTORS,
    WorkTile,
    length_of,
    open_work_tile,
    queued,
    take_work,
)
from pullback.ops.attention.sm90.score_mod import load_bias, score_mod_by_key, score_mod_by_query, start_storing_dbias
from pullback.ops.attention.sm90.selection import position_of


@gluon.jit
def _vector(
    smem: SharedStorage, params: ConsumerParams, work: WorkTile, MATRIX: gl.constexpr, STEP: gl.constexpr
) -> gl.tuple:
    """Pointers to the first number of each stationary row, and which of those rows exist."""
    rows = work.row + gl.arange(0, ROWS, row_layout(STEP))
    offsets = queued(smem.queue, work.queue_slot, VECTORS) + MATRIX * params.vector_steps[0] + rows * params.spacing
    present = rows < length_of(smem, params, work.queue_slot)
    return params.vectors + offsets, present & (queued(smem.queue, work.queue_slot, MATRICES) > MATRIX)


@gluon.jit
def _store_residual(
    pointers: gl.tensor, present: gl.tensor, out: gl.tensor, DTYPE: gl.constexpr, SPACING: gl.constexpr
) -> None:
    words = packed_residual(out, gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout)), DTYPE)
    places = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :] + LSE_PARTS
    gl.store(along_rows(pointers, words) + places, words, along_rows(present, words) & (places < SPACING))


@gluon.jit
def fwd(
    smem: SharedStorage, targets: gl.tuple, params: ConsumerParams, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    STEP: gl.constexpr = CONFIG.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    queue_slot = take_work(number, CONSUMER)
    while queued(smem.queue, queue_slot, MATRICES) > 0:
        work, edge = (
            open_work_tile(smem, params, queue_slot, number, CONSUMER, STEP),
            queued(smem.queue, queue_slot, EDGE),
        )
        qs, rngs = stationary_tiles(smem, work, 0, CONSUMER, CONFIG), dropout_rngs(smem, params, work, 0, CONFIG)
        states = [
            (gl.full([ROWS], LOWEST, gl.float32, row_layout(STEP)), thread_sums(zeros(STEP)), zeros(SIZE)) for _ in qs
        ]
        turn = pass_over(smem.streamed, turn, work.before)
        for passed in range(work.start * STEP, work.end * STEP, STEP):
            at = position_of(params, passed, CONFIG)
            slot, advanced, pending, row_state = consumer_wait(smem.streamed, turn), (), (), ()
            started = start_wgmma(qs[0], matrix_in(smem.streamed_tiles[0], slot, 0))
            bias = load_bias(smem, slot, CONSUMER, CONFIG, False)
            for m in gl.static_range(len(qs)):
                row_max, row_sum, values = states[m]
                qk = warpgroup_mma_wait(1 * (m > 0), (started,))
                scores = score_mod_by_query(qk, smem, params, bias, slot, m)
                scores = mask_keys(scores, smem, params, (work, slot, at, edge), m)
                scores = mask_window(scores, params, work.aligned, at)
                new_max, weights, rescale = online_softmax(scores, row_max)
                row_sum, v = (
                    row_sum * along_rows(rescale, row_sum) + thread_sums(weights),
                    matrix_in(smem.streamed_tiles[1], slot, m),
                )
                dropped = drop(weights, params, rngs, (work.row, at), m, False)
                operand, values = as_operand(dropped, v), values * by_row(rescale, SIZE)
                if m + 1 < len(qs):
                    started = start_wgmma(qs[m + 1], matrix_in(smem.streamed_tiles[0], slot, m + 1))
                if m > 0:
                    advanced += (row_state + warpgroup_mma_wait(1 * (m + 1 < len(qs)), pending)[:1],)
                row_state, pending = (new_max, row_sum), (warpgroup_mma(operand, v, values, is_async=True), operand)
            states = advanced + (row_state + warpgroup_mma_wait(0, pending)[:1],)
            consumer_release(smem.streamed, slot)
            turn += 1
        turn = pass_over(smem.streamed, turn, work.after)

        outs = ()
        for m in gl.static_range(len(qs)):
            row_sum = row_sums(states[m][1], STEP)
            pointers, present = _vector(smem, params, work, m, STEP)
            gl.store(pointers, states[m][0], present)
            gl.store(pointers + 1, gl.log(row_sum), present)
            outs += (states[m][2] * by_row(dropout_gain(params.dropout) / gl.where(row_sum == 0, 1.0, row_sum), SIZE),)
            if params.spacing > LSE_PARTS:
                _store_residual(pointers, present, outs[m], targets[0].dtype, params.spacing)
        epilogue(smem, params, targets, work, (outs,), CONSUMER, CONFIG)
        number += 1
        queue_slot = take_work(number, CONSUMER)


@gluon.jit
def _add_fragments(pointer: gl.tensor, tile: gl.tensor) -> None:
    """See common/bias_layout.py."""
    runs = tile.reshape(4, 2, 8, tile.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(ROWS * tile.shape[1])
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    pointers = pointer + gl.arange(0, runs.shape[0], layout)
    gl.atomic_add(pointers, gl.convert_layout(runs, layout, assert_trivial=True), sem="relaxed")


@gluon.jit
def bwd_dq(
    smem: SharedStorage, targets: gl.tuple, params: ConsumerParams, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """A second target is the gradient of a bias that each matrix has for itself."""
    STEP: gl.constexpr = CONFIG.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    queue_slot = take_work(number, CONSUMER)
    while queued(smem.queue, queue_slot, MATRICES) > 0:
        work, edge = (
            open_work_tile(smem, params, queue_slot, number, CONSUMER, STEP),
            queued(smem.queue, queue_slot, EDGE),
        )
        qs, douts = stationary_tiles(smem, work, 0, CONSUMER, CONFIG), stationary_tiles(smem, work, 1, CONSUMER, CONFIG)
        terms = ()
        for m in gl.static_range(len(qs)):
            pointers, present = _vector(smem, params, work, m, STEP)
            row_max = gl.load(pointers, present, other=0)[:, None]
            log2_sum = gl.load(pointers + params.vector_steps[1], present, other=-NEG_INF)[:, None]
            terms += ((row_max, log2_sum, gl.load(pointers + 2 * params.vector_steps[1], present, other=0)[:, None]),)
        strip = (queued(smem.queue, queue_slot, SUMS) + work.row // ROWS * params.sum_steps[1]) // 16 * 16
        subtracts = queued(smem.queue, queue_slot, SUBTRACTS) != 0
        dqs, rngs = [zeros(SIZE) for _ in qs], dropout_rngs(smem, params, work, 0, CONFIG)
        turn = pass_over(smem.streamed, turn, work.before)
        for passed in range(work.start * STEP, work.end * STEP, STEP):
            at = position_of(params, passed, CONFIG)
            slot, advanced, pending, dbias = consumer_wait(smem.streamed, turn), (), (), 0.0
            started = start_wgmma(qs[0], matrix_in(smem.streamed_tiles[0], slot, 0))
            dstarted = start_wgmma(douts[0], matrix_in(smem.streamed_tiles[1], slot, 0))
            bias = load_bias(smem, slot, CONSUMER, CONFIG, False)
            for m in gl.static_range(len(qs)):
                k = matrix_in(smem.streamed_tiles[0], slot, m)
                qk = warpgroup_mma_wait(1 + (m > 0), (started,))
                scores = score_mod_by_query(qk, smem, params, bias, slot, m)
                scores = mask_keys(scores, smem, params, (work, slot, at, edge), m)
                scores = mask_window(scores, params, work.aligned, at)
                if subtracts:
                    scores -= terms[m][0]
                weights = gl.exp2(scores * LOG2_E - terms[m][1])
                dropped = drop(weights, params, rngs, (work.row, at), m, False)
                if m > 0:
                    dweights, dq = warpgroup_mma_wait(0, (dstarted,) + pending)[:2]
                    advanced += (dq,)
                else:
                    dweights = warpgroup_mma_wait(0, (dstarted,))
                dscores = dscores_of(weights, dropped, dweights, terms[m][2], params.dropout)
                dbias = dscores if m == 0 else dbias + dscores
                operand = as_operand(dscores, k)
                if m + 1 < len(qs):
                    started = start_wgmma(qs[m + 1], matrix_in(smem.streamed_tiles[0], slot, m + 1))
                    dstarted = start_wgmma(douts[m + 1], matrix_in(smem.streamed_tiles[1], slot, m + 1))
                pending = warpgroup_mma(operand, k, dqs[m], is_async=True), operand
            if params.sums is not None:
                _add_fragments(params.sums + (strip + at * ROWS), dbias)
            if len(targets) > 1:
                place = slot * CONFIG.consumers + CONSUMER
                start_storing_dbias(dbias, targets[1], corner_of(smem, params, work, at), smem, place)
            dqs = advanced + (warpgroup_mma_wait(0, pending)[0],)
            if len(targets) > 1:
                tma.store_wait(0)
            consumer_release(smem.streamed, slot)
            turn += 1
        turn = pass_over(smem.streamed, turn, work.after)
        epilogue(smem, params, targets[:1], work, ([dq * params.scale for dq in dqs],), CONSUMER, CONFIG)
        number += 1
        queue_slot = take_work(number, CONSUMER)


@gluon.jit
def bwd_dkdv(
    smem: SharedStorage, targets: gl.tuple, params: ConsumerParams, CONSUMER: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """With one target, it gives dk if v is stationary too, and else dv."""
    STEP: gl.constexpr = CONFIG.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    GIVES_DK: gl.constexpr = len(smem.stationary_tiles) > 1
    GIVES_DV: gl.constexpr = len(targets) > 1 or not GIVES_DK
    DV_FIRST: gl.constexpr = GIVES_DV and SIZE > 64  # then WGMMAs bind, and each starts as soon as it can
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    queue_slot = take_work(number, CONSUMER)
    while queued(smem.queue, queue_slot, MATRICES) > 0:
        work = open_work_tile(smem, params, queue_slot, number, CONSUMER, STEP)
        ks = stationary_tiles(smem, work, 0, CONSUMER, CONFIG)
        vs = stationary_tiles(smem, work, 1, CONSUMER, CONFIG) if GIVES_DK else ()
        sums, subtracts = (
            [[zeros(SIZE) for target in targets] for _ in ks],
            queued(smem.queue, queue_slot, SUBTRACTS) != 0,
        )
        key_terms = ()
        for m in gl.static_range(len(ks) * (params.vectors is not None)):
            pointers, present = _vector(smem, params, work, m, STEP)
            key_terms += (gl.load(pointers, present, other=NEG_INF),)
        for head in range(params.heads):
            key_sums, rngs = [thread_sums(zeros(STEP)) for _ in ks], dropout_rngs(smem, params, work, head, CONFIG)
            turn = pass_over(smem.streamed, turn, work.before)
            for passed in range(work.start * STEP, work.end * STEP, STEP):
                at = position_of(params, passed, CONFIG)
                slot, advanced, advanced_key_sums, pending = consumer_wait(smem.streamed, turn), (), (), ()
                for m in gl.static_range(len(ks)):
                    q, dout = matrix_in(smem.streamed_tiles[0], slot, m), matrix_in(smem.streamed_tiles[1], slot, m)
                    started = start_wgmma(ks[m], q)
                    if GIVES_DK:
                        dstarted = start_wgmma(vs[m], dout)
                    if m == 0:
                        bias = load_bias(smem, slot, CONSUMER, CONFIG, True)
                        qk = warpgroup_mma_wait(1 * GIVES_DK, (started,))
                    else:
                        qk, dk, dv = warpgroup_mma_wait(1, (started,) + pending)[:3]
                        advanced += ((dk, dv),)
                    scores = mask_window(score_mod_by_key(qk, params, bias, key_terms, m), params, work.aligned, at)
                    if subtracts:
                        scores -= term_in(smem, 3 * slot, m, STEP)
                    weights = gl.exp2(scores * LOG2_E - term_in(smem, 3 * slot + 1, m, STEP))
                    dropped, products, operands = drop(weights, params, rngs, (work.row, at), m, True), (), ()
                    if GIVES_DV:
                        operands = (as_operand(dropped, dout),)
                    if DV_FIRST:
                        products = (warpgroup_mma(operands[0], dout, sums[m][len(targets) - 1], is_async=True),)
                    if GIVES_DK:
                        dweights = warpgroup_mma_wait(1 * DV_FIRST, (dstarted,))
                        delta = term_in(smem, 3 * slot + 2, m, STEP)
                        dscores = dscores_of(weights, dropped, dweights, delta, params.dropout)
                        for_k = as_operand(dscores, q)
                        if GIVES_DV and not DV_FIRST:
                            products = (warpgroup_mma(operands[0], dout, sums[m][1], is_async=True),)
                        products = (warpgroup_mma(for_k, q, sums[m][0], is_async=True),) + products
                        operands += (for_k,)
                    pending = products + operands
                    advanced_key_sums += (key_sums[m] if params.sums is None else key_sums[m] + thread_sums(dscores),)
                sums, key_sums = advanced + (warpgroup_mma_wait(0, pending)[: len(targets)],), advanced_key_sums
                consumer_release(smem.streamed, slot)
                turn += 1
            turn = pass_over(smem.streamed, turn, work.after)
            for m in gl.static_range(len(ks) * (params.sums is not None)):
                at_head = queued(smem.queue, queue_slot, SUMS) + m * params.sum_steps[0] + head * params.sum_steps[1]
                pointers = params.sums + (at_head + work.row + gl.arange(0, ROWS, row_layout(STEP)))
                gl.store(pointers, row_sums(key_sums[m], STEP), key_terms[m] != NEG_INF)

        results = ()
        for n in gl.static_range(len(targets)):
            factor = params.scale if GIVES_DK and n == 0 else dropout_gain(params.dropout)
            results += (zero_hidden_keys([own[n] * factor for own in sums], key_terms),)
        epilogue(smem, params, targets, work, results, CONSUMER, CONFIG)
        number += 1
        queue_slot = take_work(number, CONSUMER)
