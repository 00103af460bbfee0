"""The sm90 kernel's arguments, besides its TMA descriptors."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from pullback.device_lib.matrices import Matrices
from pullback.ops.attention.common.batch_axes import Strides
from pullback.ops.attention.common.params import Dropout
from pullback.ops.attention.sm90 import heuristics

ROWS = gl.constexpr(heuristics.ROWS)


class ConsumerParams(NamedTuple):
    """All that a consumer knows besides shared memory. Each field costs it registers."""

    scale: float
    length: int  # of the stationary axis
    low: int | None  # the window keeps streamed - stationary from here
    high: int | None  # to here
    heads: int  # that a work tile streams in turn
    vectors: Any  # a few numbers for each stationary row: the LSE, with delta in bwd_dq; or the key terms
    vector_steps: tuple[int, int]  # to the next matrix, and to a row's next number
    sums: Any  # for the gradient of a bias
    sum_steps: tuple[int, int]  # to the next matrix; and to the next strip, or head
    dropout: Dropout | None
    entries: Any  # of a selection's lists
    rngs: Strides  # these number the matrices, along a work tile's index
    has_key_bias: gl.constexpr
    is_varlen: gl.constexpr  # then lengths are the longest, and the window lies around each sequence's diagonal
    spacing: gl.constexpr  # from one row's numbers to the next one's


class SchedulerParams(NamedTuple):
    counters: Any
    sizes: tuple[int, int, int]  # of a work tile's index; its matrices lie along the second
    length: int  # of the streamed axis
    edges: Matrices | None  # see preprocess.py
    records: Matrices | None  # of a selection's lists
    order: Any  # of the work tiles, if their lists are inverted
    vector_strides: tuple[int, ...]
    sum_strides: tuple[int, ...]  # the last is from copy to copy
    bounds: tuple[Any, ...]  # () or, for the stationary side and then the streamed one, cu_seqlens and the total
    counter: gl.constexpr  # this launch's
    top_left: gl.constexpr
    copies: gl.constexpr
    by_key: gl.constexpr
