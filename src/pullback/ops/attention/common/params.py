"""A call as the kernels see it: one tuple that all of them take, in which None or () switches a feature off."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pullback.device_lib.matrices import BROADCAST, Matrices
from pullback.ops.attention.call import Call, is_pair_term, matrix_shape, varies
from pullback.ops.attention.common.batch_axes import Axes, Strides, axes_of
from pullback.ops.block_layout.schedule_device import Schedule
from pullback.runtime._triton_compat import misreads_thin_fragments
from pullback.runtime.device import Gpu, allows_tf32, current_gpu
from pullback.runtime.plan import empty
from pullback.runtime.random import threshold_of
from pullback.runtime.sizes import round_up
from pullback.runtime.symbols import calculated

SHORT = 64
FEW_QUERIES = 16
SMALL_PADDING = 2**20  # elements

Kernel = Literal["fwd", "bwd_dq", "bwd_dkdv"]
KERNELS: tuple[Kernel, ...] = ("fwd", "bwd_dq", "bwd_dkdv")
KERNELS_OF = {"forward": KERNELS[:1], "backward": KERNELS[1:]}


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    gain: float  # 1 / (1 - rate)


class Varlen(NamedTuple):
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    total_q: int
    total_k: int
    numbering: Strides  # from an index to its sequence
    lse_padding: tl.constexpr  # to which each sequence's LSE and delta are padded


class Problem(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    sizes: tuple[int, ...]  # of the batch axes; see batch_axes.py
    queries: int  # in a matrix; the most, in a varlen call
    keys: int
    varlen: Varlen | None
    left: int | None
    right: int | None
    scale: float
    softcap: float | None
    sinks: Matrices | None
    slopes: Matrices | None
    staged_biases: tuple[Matrices, ...]  # see bias_layout.py
    table: Matrices | None  # staged too; see relative_bias.py
    biases: tuple[Matrices, ...]  # read in place on every tile
    mask_bits: tuple[Matrices, ...]  # see bitmask.py
    tile_lists: Matrices | None  # each kernel's own, see block_mask.py; without them every tile is partial
    schedule: Schedule | None  # each kernel's own, under a layout; it replaces the tile lists
    key_biases: tuple[Matrices, ...]  # the same for all queries
    key_masks: tuple[Matrices, ...]  # the same for a group's heads too, so a hidden key is hidden from all its readers
    kept_keys: Matrices | None  # their list, which replaces the key masks; see triton/key_compaction.py
    dropout: Dropout | None
    rngs: Strides  # these number the matrices, each of which has its own stream of random bits
    # The constants come last, as in Matrices.
    top_left: tl.constexpr
    key_biases_everywhere: tl.constexpr  # or else they are read only on the edge; see block_info.py
    qk_size: tl.constexpr
    v_size: tl.constexpr
    keeps_residual: tl.constexpr
    precision: tl.constexpr  # of float32 GEMMs: "ieee", "tf32" or "bf16x6"

    def for_packed_heads(self) -> "Problem":
        """For a tile whose rows are of several heads, in which a bias for each head and key is one for each pair."""
        return self._replace(biases=self.biases + self.key_biases, key_biases=())


class Traits(NamedTuple):
    """All that a choice of tiles depends on. It knows little of the lengths, so that new ones compile nothing."""

    qk_size: int
    v_size: int
    itemsize: int
    pair_bytes: int  # bytes of bias read for each score
    shared: bool  # whether neighbouring matrices share their pair biases
    alike: bool  # whether they also need the same tiles, so that a program can take several
    short: bool  # whether a matrix of scores is at most SHORT by SHORT
    decoded_rows: int  # the queries of a whole group, if each head has few and the call is not short; else 0
    block: int  # of the layout or the selection, or 0
    relative: bool = False  # whether it has a table
    selects: bool = False  # whether it has a selection
    token_heads: int = 0  # of a group, if that is for each token
    tf32: bool = False


class Setup(NamedTuple):
    """What the launchers decide about a call."""

    call: Call
    axes: Axes
    traits: Traits
    padding: int  # a size that all the backend's tiles divide
    dq_rows: int  # the queries in a tile of its bwd_dq kernel
    scores_per_thread: int  # the fewest in any of its kernels
    bf16x6: bool = False  # see device_lib/split_dot.py

    @property
    def is_long(self) -> bool:
        """Whether scores are many for each key, and no bias has one number for each."""
        *_, queries, keys = self.call.shape
        has_pair_bias = any(min(matrix_shape(bias)) > 1 for bias in self.call.biases)
        return min(queries * self.axes.sizes[0], keys) >= long_length(current_gpu()) and not has_pair_bias

    @property
    def compacts(self) -> bool:
        call = self.call
        has_own_order = call.mask_bits or call.is_varlen or self.traits.decoded_rows or self.traits.block
        # A table is read, and its gradient summed, by runs of neighbouring keys.
        return bool(call.key_masks) and self.is_long and not has_own_order and call.table is None

    @property
    def window(self) -> tuple[int | None, int | None]:
        """The least and the most of key - query that are kept. Packed sequences each add their own diagonal."""
        call = self.call
        diagonal = 0 if call.top_left or call.is_varlen else call.shape[-1] - call.shape[-2]
        return (
            None if call.left is None else diagonal - call.left,
            None if call.right is None else diagonal + call.right,
        )

    @property
    def dropout(self) -> Dropout | None:
        call = self.call
        return None if call.seed is None else Dropout(call.seed, threshold_of(call.dropout), 1 / (1 - call.dropout))

    @property
    def is_deterministic(self) -> bool:
        return self.call.deterministic or torch.are_deterministic_algorithms_enabled()

    def buffer(self, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
        buffer = empty(self.call.q, shape, dtype)
        return buffer.zero_() if zeroed else buffer

    def interleaved(self, programs: int, tiles: int) -> int:
        """How many batch groups take turns where mainloops differ in length: enough to fill the GPU, few for L2."""
        return calculated(math.gcd, programs // tiles, 8 if tiles < 128 else 4)

    def can_pad(self, matrices: int) -> bool:
        """Whether padding this many matrices of scores to whole tiles takes little memory beside the queries."""
        (*_, queries, keys), block = self.call.shape, self.padding
        padding = matrices * (round_up(queries, block) * round_up(keys, block) - queries * keys)
        return padding <= max(self.call.q.numel() // 2, SMALL_PADDING)

    def stages(self, bias: Tensor) -> bool:
        """A copy of a pair bias pays when several matrices read it, or when its layout is scattered, as T5's is.

        One that differs for every matrix of a batch is as large as the scores, and is never copied.
        """
        if not is_pair_term(bias) or self.traits.decoded_rows or self.traits.block:
            return False
        if self.scores_per_thread * min(bias.element_size(), 4) < 16 and misreads_thin_fragments():
            return False
        sizes = self.axes.sizes_of(self.axes.matrices(bias))
        by_sample = any(varies(bias, axis) for axis in range(-bias.ndim, -3))
        pays = sizes != self.axes.sizes or (bias.stride(-1) != 1 and not by_sample)
        return pays and self.can_pad(math.prod(sizes))

    def problem(self, staged: Sequence[Matrices], table: Matrices | None = None) -> Problem:
        """`staged` holds the copies of the biases that this `stages`."""
        call, axes = self.call, self.axes
        in_place = [axes.term(bias) for bias in call.biases if not self.stages(bias)]
        biases, key_biases = _partition(in_place, lambda bias: bias.row is BROADCAST)
        sinks, slopes = (None if own is None else axes.term(own) for own in (call.sinks, call.slopes))
        dropout, varlen = self.dropout, None
        if call.is_varlen:
            totals, block = (call.q.shape[-2], call.k.shape[-2]), tl.constexpr(self.dq_rows)
            varlen = Varlen(call.cu_seqlens_q, call.cu_seqlens_k, *totals, axes.counting(with_heads=False), block)
        return Problem(
            q=axes.of_queries(axes.rows(call.q)),
            k=axes.of_keys(axes.rows(call.k)),
            v=axes.of_keys(axes.rows(call.v)),
            sizes=axes.sizes,
            queries=call.shape[-2],
            keys=call.shape[-1],
            varlen=varlen,
            left=call.left,
            right=call.right,
            scale=call.scale,
            softcap=call.softcap,
            sinks=sinks,
            slopes=slopes,
            staged_biases=tuple(staged),
            table=table,
            biases=biases,
            mask_bits=tuple(map(axes.term, call.mask_bits)),
            tile_lists=None,
            schedule=None,
            key_biases=key_biases,
            key_masks=tuple(map(axes.term, call.key_masks)),
            kept_keys=None,
            dropout=dropout,
            rngs=() if dropout is None else axes.counting(),
            top_left=tl.constexpr(call.top_left),
            key_biases_everywhere=tl.constexpr(bool(key_biases) and (self.is_long or self.traits.decoded_rows > 0)),
            qk_size=tl.constexpr(call.q.shape[-1]),
            v_size=tl.constexpr(call.v.shape[-1]),
            keeps_residual=tl.constexpr(call.keeps_residual),
            precision=tl.constexpr("bf16x6" if self.bf16x6 else "tf32" if self.traits.tf32 else "ieee"),
        )


def set_up(call: Call, padding: int, dq_rows: int, scores_per_thread: int, bf16x6: bool = False) -> Setup:
    axes = axes_of(call)
    return Setup(call, axes, traits_of(call, axes), padding, dq_rows, scores_per_thread, bf16x6)


def traits_of(call: Call, axes: Axes) -> Traits:
    *_, queries, keys = call.shape
    block = call.block_size if call.layout is None else call.layout.block
    short = max(queries, keys) <= SHORT and not block
    decoded_rows = queries * axes.sizes[0] if queries <= FEW_QUERIES and not (short or block) else 0
    # With a whole group in a tile, a bias for each head and key fills it too.
    pair_bytes = sum(bias.element_size() for bias in call.biases if is_pair_term(bias) or decoded_rows or call.by_token)
    pair_bytes += 0 if call.table is None else min(call.table.element_size(), 4)
    differ = call.is_varlen or decoded_rows or any(axes.term(bits).batch[1] is not BROADCAST for bits in call.mask_bits)
    sizes = call.q.shape[-1], call.v.shape[-1], call.q.element_size()
    shared = axes.shared and not block
    features = call.table is not None, call.selection is not None, axes.sizes[0] if call.by_token else 0
    return Traits(
        *sizes,
        pair_bytes,
        shared,
        shared and not differ,
        short,
        decoded_rows,
        block,
        *features,
        allows_tf32(call.q.dtype),
    )


def long_length(gpu: Gpu) -> int:
    """From this many queries and keys on, a pass over the keys costs little beside the scores."""
    return 72 if gpu.backend == "interpreter" else 2048


def _partition(terms: Iterable[Matrices], test: Callable[[Matrices], bool]) -> list[tuple[Matrices, ...]]:
    """Those that fail `test`, and those that pass."""
    parts: list[tuple[Matrices, ...]] = [(), ()]
    for term in terms:
        parts[test(term)] += (term,)
    return parts
