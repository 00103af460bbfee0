"""The score modifications that the sm90 kernel has: the scale, a pair bias and a key bias.

All are linear, so there is no `score_mod_backward`. A nonlinear one would multiply `dscores` in `consumers.py`, after
the biases' gradients have been taken from it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pullback.ops.attention.common.score_mod import scaled_sum
from pullback.ops.attention.sm90.mma import accumulator_layout, async_store, matrix_in, term_in
from pullback.ops.attention.sm90.params import ConsumerParams
from pullback.ops.attention.sm90.pipeline import SharedStorage


@gluon.jit
def _widened(tile: gl.tensor) -> gl.tensor:
    if tile.dtype == gl.bfloat16:  # the compiler takes three instructions for a pair
        pair: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(pair, "=r,=r,r", [tile], gl.float32, is_pure=True, pack=2)
    else:
        return tile.to(gl.float32)


@gluon.jit
def load_bias(
    smem: SharedStorage, slot: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, BY_KEY: gl.constexpr
) -> gl.tuple:
    """() or the one tile that the batch group shares."""
    if len(smem.bias) == 0:
        return ()
    else:
        tile = matrix_in(smem.bias[0], slot * CONFIG.consumers + CONSUMER, 0)
        return (_widened((tile.permute((1, 0)) if BY_KEY else tile).load(accumulator_layout(CONFIG.step))),)


@gluon.jit
def start_storing_dbias(
    dbias: gl.tensor, target: tma.tensor_descriptor, corner: gl.tuple, smem: SharedStorage, place: gl.tensor
) -> None:
    """It leaves through the `place` that held its bias, so the slot is released only after `tma.store_wait`."""
    matrix_in(smem.bias[0], place, 0).store(dbias.to(target.dtype))
    fence_async_shared()
    async_store(target, corner, smem.bias[0].index(place))


@gluon.jit
def score_mod_by_query(
    qk: gl.tensor, smem: SharedStorage, params: ConsumerParams, bias: gl.tuple, slot: gl.tensor, MATRIX: gl.constexpr
) -> gl.tensor:
    if params.has_key_bias:
        return scaled_sum(qk, params.scale, bias + (term_in(smem, slot, MATRIX, qk.shape[1]),))
    else:
        return scaled_sum(qk, params.scale, bias)


@gluon.jit
def score_mod_by_key(
    qk: gl.tensor, params: ConsumerParams, bias: gl.tuple, key_terms: gl.tuple, MATRIX: gl.constexpr
) -> gl.tensor:
    if params.has_key_bias:
        return scaled_sum(qk, params.scale, bias + (key_terms[MATRIX][:, None],))
    else:
        return scaled_sum(qk, params.scale, bias)
