"""The masks that the sm90 kernel has: key-only masks, the ends of packed sequences, and the local window."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.device_lib.exponentials import NEG_INF
from pullback.ops.attention.common.mask import mask_after, mask_before
from pullback.ops.attention.sm90.mma import by_row, term_in
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage
from pullback.ops.attention.sm90.scheduler import MATRICES, queued


@gluon.jit
def _columns_of(scores: gl.tensor) -> gl.tuple:
    """In two terms, of which only the second depends on the thread.

    Moved across a comparison, it leaves a constant; or else ptxas 13 keeps every column in a register, and spills.
    """
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return columns & ~6, columns & 6


@gluon.jit
def mask_keys(
    scores: gl.tensor, smem: SharedStorage, params: ConsumerParams, coord: gl.tuple, MATRIX: gl.constexpr
) -> gl.tensor:
    """Where keys are streamed."""
    work, slot, at, edge = coord
    if len(smem.terms) > 0 and at + scores.shape[1] > edge:
        # A matrix past the last has zeros for terms, and would let a hidden NaN into the bias's gradient.
        kept = term_in(smem, slot, MATRIX, scores.shape[1]) != NEG_INF
        kept &= queued(smem.queue, work.queue_slot, MATRICES) > MATRIX
        scores = gl.where(kept, scores, NEG_INF)
    if params.is_varlen and at + scores.shape[1] > edge:
        columns, own = _columns_of(scores)
        scores = mask_after(scores, columns, edge - 1 - at - own)
    return scores


@gluon.jit
def mask_window(scores: gl.tensor, params: ConsumerParams, row: gl.tensor, at: gl.tensor) -> gl.tensor:
    if (params.low is not None or params.high is not None) and _crosses_window(params, row, at, scores.shape[1]):
        scores = _within_window(scores, params, row, at)
    return scores


@gluon.jit
def _crosses_window(params: ConsumerParams, row: gl.tensor, at: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    crosses = gl.cast(0, gl.int1)
    if params.low is not None:
        crosses |= at - (row + ROWS - 1) < params.low
    if params.high is not None:
        crosses |= at + STEP - 1 - row > params.high
    return crosses


@gluon.jit
def _within_window(scores: gl.tensor, params: ConsumerParams, row: gl.tensor, at: gl.tensor) -> gl.tensor:
    columns, own = _columns_of(scores)
    rows = (row - at + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout)))[:, None] - own
    if params.low is not None:
        scores = mask_before(scores, columns, rows + params.low)
    if params.high is not None:
        scores = mask_after(scores, columns, rows + params.high)
    return scores


@gluon.jit
def zero_hidden_keys(tiles: gl.tuple, key_terms: gl.tuple) -> gl.tuple:
    """Where keys are stationary, a hidden one reaches only its own row of the results."""
    if len(key_terms) == 0:
        return tiles
    else:
        kept = ()
        for m in gl.static_range(len(tiles)):
            kept += (gl.where(by_row(key_terms[m], tiles[m].shape[1]) == NEG_INF, 0.0, tiles[m]),)
        return kept
