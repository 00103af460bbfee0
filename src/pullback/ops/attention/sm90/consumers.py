"""What a consumer does with a job, for each of attention's three kernels. The formulas are the portable kernels'.

Products are asynchronous, and end in the order that they start. `warpgroup_mma_wait(n, ...)` lets the last n run on, so
one matrix's last product overlaps the next one's exponentials. What is `pending` includes that product's operand, whose
registers it still reads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from pullback.device_lib.exponentials import HIDDEN, LOWEST, exp_below
from pullback.ops.attention.common.score_mod import scaled_sum, weights_of
from pullback.ops.attention.sm90.kernel import ROWS, Pipes, Scoring, acquire, pass_over, release
from pullback.ops.attention.sm90.mma import (
    Job,
    as_operand,
    by_row,
    close_job,
    is_on_band,
    load_bias,
    matrix_in,
    open_job,
    owned_tiles,
    row_layout,
    row_sums,
    scale_sums,
    scores_of_queries,
    start_products,
    term_in,
    thread_sums,
    within_band,
    zeros,
)
from pullback.ops.attention.sm90.scheduler import EDGE, MATRICES, SUMS, VECTORS, noted, take_note


@gluon.jit
def _vector(
    pipes: Pipes, scoring: Scoring, job: Job, MATRIX: gl.constexpr, STEP: gl.constexpr, SPACING: gl.constexpr
) -> gl.tuple:
    """Pointers to the first number of each owned row, and which of those rows exist."""
    rows = job.row + gl.arange(0, ROWS, row_layout(STEP))
    offsets = noted(pipes.notes, job.note, VECTORS) + MATRIX * scoring.vector_steps[0] + rows * SPACING
    return scoring.vectors + offsets, (rows < scoring.length) & (noted(pipes.notes, job.note, MATRICES) > MATRIX)


@gluon.jit
def forward(pipes: Pipes, targets: gl.tuple, scoring: Scoring, CONSUMER: gl.constexpr, TILES: gl.constexpr) -> None:
    STEP: gl.constexpr = TILES.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    note = take_note(number, CONSUMER)
    while noted(pipes.notes, note, MATRICES) > 0:
        job, edge = open_job(pipes, scoring, note, number, CONSUMER, STEP), noted(pipes.notes, note, EDGE)
        qs = owned_tiles(pipes, job, 0, CONSUMER, TILES)
        states = [
            (gl.full([ROWS], LOWEST, gl.float32, row_layout(STEP)), thread_sums(zeros(STEP)), zeros(SIZE)) for _ in qs
        ]
        turn = pass_over(pipes.streamed, turn, job.before)
        for at in range(job.start * STEP, job.end * STEP, STEP):
            slot, advanced, pending, row_state = acquire(pipes.streamed, turn), (), (), ()
            started = start_products(qs[0], matrix_in(pipes.walked_tiles[0], slot, 0))
            bias = load_bias(pipes, slot, CONSUMER, TILES, False)
            for m in gl.static_range(len(qs)):
                largest, total, values = states[m]
                products = warpgroup_mma_wait(1 * (m > 0), (started,))
                scores = scores_of_queries(products, pipes, scoring, bias, (job, slot, at, edge), m)
                new_largest = gl.maximum(largest, gl.max(scores, 1))
                weights, decay = exp_below(scores, new_largest[:, None]), exp_below(largest, new_largest)
                total, v = scale_sums(total, decay) + thread_sums(weights), matrix_in(pipes.walked_tiles[1], slot, m)
                operand, values = as_operand(weights, v), values * by_row(decay, SIZE)
                if m + 1 < len(qs):
                    started = start_products(qs[m + 1], matrix_in(pipes.walked_tiles[0], slot, m + 1))
                if m > 0:
                    advanced += (row_state + warpgroup_mma_wait(1 * (m + 1 < len(qs)), pending)[:1],)
                row_state, pending = (new_largest, total), (warpgroup_mma(operand, v, values, is_async=True), operand)
            states = advanced + (row_state + warpgroup_mma_wait(0, pending)[:1],)
            release(pipes.streamed, slot)
            turn += 1
        turn = pass_over(pipes.streamed, turn, job.after)

        outs = ()
        for m in gl.static_range(len(qs)):
            total = row_sums(states[m][1], STEP)
            pointers, present = _vector(pipes, scoring, job, m, STEP, 2)
            gl.store(pointers, states[m][0], present)
            gl.store(pointers + 1, gl.log(total), present)
            outs += (states[m][2] * by_row(1 / gl.where(total == 0, 1.0, total), SIZE),)
        close_job(pipes, targets, job, (outs,), CONSUMER, TILES)
        number += 1
        note = take_note(number, CONSUMER)


@gluon.jit
def _add_fragments(pointer: gl.tensor, tile: gl.tensor) -> None:
    """See fragments.py."""
    runs = tile.reshape(4, 2, 8, tile.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(ROWS * tile.shape[1])
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    pointers = pointer + gl.arange(0, runs.shape[0], layout)
    gl.atomic_add(pointers, gl.convert_layout(runs, layout, assert_trivial=True), sem="relaxed")


@gluon.jit
def queries(pipes: Pipes, targets: gl.tuple, scoring: Scoring, CONSUMER: gl.constexpr, TILES: gl.constexpr) -> None:
    STEP: gl.constexpr = TILES.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    note = take_note(number, CONSUMER)
    while noted(pipes.notes, note, MATRICES) > 0:
        job, edge = open_job(pipes, scoring, note, number, CONSUMER, STEP), noted(pipes.notes, note, EDGE)
        qs, douts = owned_tiles(pipes, job, 0, CONSUMER, TILES), owned_tiles(pipes, job, 1, CONSUMER, TILES)
        terms = ()
        for m in gl.static_range(len(qs)):
            pointers, present = _vector(pipes, scoring, job, m, STEP, 1)
            largest = gl.load(pointers, present, other=-HIDDEN)[:, None]
            log2_total = gl.load(pointers + scoring.vector_steps[1], present, other=0)[:, None]
            terms += (
                (largest, log2_total, gl.load(pointers + 2 * scoring.vector_steps[1], present, other=0)[:, None]),
            )
        strip = (noted(pipes.notes, note, SUMS) + job.row // ROWS * scoring.sum_steps[1]) // 16 * 16
        dqs = [zeros(SIZE) for _ in qs]
        turn = pass_over(pipes.streamed, turn, job.before)
        for at in range(job.start * STEP, job.end * STEP, STEP):
            slot, advanced, pending, dbias = acquire(pipes.streamed, turn), (), (), 0.0
            started = start_products(qs[0], matrix_in(pipes.walked_tiles[0], slot, 0))
            dstarted = start_products(douts[0], matrix_in(pipes.walked_tiles[1], slot, 0))
            bias = load_bias(pipes, slot, CONSUMER, TILES, False)
            for m in gl.static_range(len(qs)):
                k = matrix_in(pipes.walked_tiles[0], slot, m)
                products = warpgroup_mma_wait(1 + (m > 0), (started,))
                scores = scores_of_queries(products, pipes, scoring, bias, (job, slot, at, edge), m)
                weights = weights_of(scores, terms[m][0], terms[m][1])
                if m > 0:
                    dweights, dq = warpgroup_mma_wait(0, (dstarted,) + pending)[:2]
                    advanced += (dq,)
                else:
                    dweights = warpgroup_mma_wait(0, (dstarted,))
                dscores = weights * (dweights - terms[m][2])
                dbias = dscores if m == 0 else dbias + dscores
                operand = as_operand(dscores, k)
                if m + 1 < len(qs):
                    started = start_products(qs[m + 1], matrix_in(pipes.walked_tiles[0], slot, m + 1))
                    dstarted = start_products(douts[m + 1], matrix_in(pipes.walked_tiles[1], slot, m + 1))
                pending = warpgroup_mma(operand, k, dqs[m], is_async=True), operand
            if scoring.sums is not None:
                _add_fragments(scoring.sums + (strip + at * ROWS), dbias)
            dqs = advanced + (warpgroup_mma_wait(0, pending)[0],)
            release(pipes.streamed, slot)
            turn += 1
        turn = pass_over(pipes.streamed, turn, job.after)
        close_job(pipes, targets, job, ([dq * scoring.scale for dq in dqs],), CONSUMER, TILES)
        number += 1
        note = take_note(number, CONSUMER)


@gluon.jit
def keys(pipes: Pipes, targets: gl.tuple, scoring: Scoring, CONSUMER: gl.constexpr, TILES: gl.constexpr) -> None:
    """A hidden key reaches only its own row of the results, which is zeroed at the end."""
    STEP: gl.constexpr = TILES.step
    SIZE: gl.constexpr = targets[0].block_type.shape[4]
    IS_WIDE: gl.constexpr = SIZE > 64  # then products bind, and each starts as soon as it can
    number, turn = gl.cast(0, gl.int32), gl.cast(0, gl.int32)
    note = take_note(number, CONSUMER)
    while noted(pipes.notes, note, MATRICES) > 0:
        job = open_job(pipes, scoring, note, number, CONSUMER, STEP)
        ks, vs = owned_tiles(pipes, job, 0, CONSUMER, TILES), owned_tiles(pipes, job, 1, CONSUMER, TILES)
        sums = [(zeros(SIZE), zeros(SIZE)) for _ in ks]
        key_terms = ()
        for m in gl.static_range(len(ks) * (scoring.vectors is not None)):
            pointers, present = _vector(pipes, scoring, job, m, STEP, 1)
            key_terms += (gl.load(pointers, present, other=HIDDEN),)
        for head in range(scoring.heads):
            key_sums = [thread_sums(zeros(STEP)) for _ in ks]
            turn = pass_over(pipes.streamed, turn, job.before)
            for at in range(job.start * STEP, job.end * STEP, STEP):
                slot, advanced, advanced_key_sums, pending = acquire(pipes.streamed, turn), (), (), ()
                for m in gl.static_range(len(ks)):
                    q, dout = matrix_in(pipes.walked_tiles[0], slot, m), matrix_in(pipes.walked_tiles[1], slot, m)
                    started, dstarted = start_products(ks[m], q), start_products(vs[m], dout)
                    if m == 0:
                        bias = load_bias(pipes, slot, CONSUMER, TILES, True)
                        products = warpgroup_mma_wait(1, (started,))
                    else:
                        products, dk, dv = warpgroup_mma_wait(1, (started,) + pending)[:3]
                        advanced += ((dk, dv),)
                    if scoring.has_key_bias:
                        scores = scaled_sum(products, scoring.scale, bias + (key_terms[m][:, None],))
                    else:
                        scores = scaled_sum(products, scoring.scale, bias)
                    if (scoring.low is not None or scoring.high is not None) and is_on_band(scoring, job.row, at, STEP):
                        scores = within_band(scores, scoring, job.row, at)
                    weights = weights_of(
                        scores, term_in(pipes, 3 * slot, m, STEP), term_in(pipes, 3 * slot + 1, m, STEP)
                    )
                    for_v = as_operand(weights, dout)
                    if IS_WIDE:
                        dv_started = warpgroup_mma(for_v, dout, sums[m][1], is_async=True)
                    dweights = warpgroup_mma_wait(1 * IS_WIDE, (dstarted,))
                    dscores = weights * (dweights - term_in(pipes, 3 * slot + 2, m, STEP))
                    for_k = as_operand(dscores, q)
                    if not IS_WIDE:
                        dv_started = warpgroup_mma(for_v, dout, sums[m][1], is_async=True)
                    pending = warpgroup_mma(for_k, q, sums[m][0], is_async=True), dv_started, for_k, for_v
                    advanced_key_sums += (key_sums[m] if scoring.sums is None else key_sums[m] + thread_sums(dscores),)
                sums, key_sums = advanced + (warpgroup_mma_wait(0, pending)[:2],), advanced_key_sums
                release(pipes.streamed, slot)
                turn += 1
            turn = pass_over(pipes.streamed, turn, job.after)
            for m in gl.static_range(len(ks) * (scoring.sums is not None)):
                at_head = noted(pipes.notes, note, SUMS) + m * scoring.sum_steps[0] + head * scoring.sum_steps[1]
                pointers = scoring.sums + (at_head + job.row + gl.arange(0, ROWS, row_layout(STEP)))
                gl.store(pointers, row_sums(key_sums[m], STEP), key_terms[m] != HIDDEN)

        dks, dvs = [own[0] * scoring.scale for own in sums], [own[1] for own in sums]
        close_job(pipes, targets, job, (_where_kept(dks, key_terms), _where_kept(dvs, key_terms)), CONSUMER, TILES)
        number += 1
        note = take_note(number, CONSUMER)


@gluon.jit
def _where_kept(tiles: gl.tuple, key_terms: gl.tuple) -> gl.tuple:
    if len(key_terms) == 0:
        return tiles
    else:
        kept = ()
        for m in gl.static_range(len(tiles)):
            kept += (gl.where(by_row(key_terms[m], tiles[m].shape[1]) == HIDDEN, 0.0, tiles[m]),)
        return kept
