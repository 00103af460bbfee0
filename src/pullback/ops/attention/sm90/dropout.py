"""Dropout in the sm90 kernel. It draws the bits of `common/dropout.py`, so each pass may run on either backend."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pullback.device_lib.matrices import offset_of
from pullback.device_lib.random import open_stream
from pullback.ops.attention.common.dropout import drop_at
from pullback.ops.attention.sm90.mma import accumulator_layout, row_layout
from pullback.ops.attention.sm90.params import ROWS, ConsumerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage
from pullback.ops.attention.sm90.scheduler import INDEX, WorkTile, queued


@gluon.jit
def dropout_rngs(
    smem: SharedStorage, params: ConsumerParams, work: WorkTile, head: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    """For each matrix, or () without dropout."""
    COUNT: gl.constexpr = CONFIG.matrices
    rngs = ()
    if params.dropout is not None:
        first, inner, last = [queued(smem.queue, work.queue_slot, INDEX + axis) for axis in (0, 1, 2)]
        for m in gl.static_range(COUNT):
            rngs += (open_stream(params.dropout.seed, offset_of((first + head, inner + m, last), params.rngs)),)
    return rngs


@gluon.jit
def drop(
    tile: gl.tensor,
    params: ConsumerParams,
    rngs: gl.tuple,
    corner: gl.tuple,
    MATRIX: gl.constexpr,
    BY_KEY: gl.constexpr,
) -> gl.tensor:
    """Without the gain. `corner` is the tile's first stationary row and first streamed one."""
    if params.dropout is not None:
        STEP: gl.constexpr = tile.shape[1]
        rows = (corner[0] + gl.arange(0, ROWS, row_layout(STEP)))[:, None]
        columns = (corner[1] + gl.arange(0, STEP, gl.SliceLayout(0, accumulator_layout(STEP))))[None, :]
        tile = drop_at(tile, params.dropout, rngs[MATRIX], columns if BY_KEY else rows, rows if BY_KEY else columns)
    return tile
