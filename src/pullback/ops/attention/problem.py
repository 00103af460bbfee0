"""A call as the kernels see it: one tuple that all of them take, in which None or () switches a feature off."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pullback.ops.attention.axes import Axes, Strides, axes_of
from pullback.ops.attention.call import Call, is_pair_term, varies
from pullback.ops.attention.tiles import SHORT, Plan, Traits, plan_for
from pullback.runtime.device import allows_tf32, current_gpu
from pullback.runtime.matrices import BROADCAST, Matrices
from pullback.runtime.random import threshold_of
from pullback.runtime.script import Script
from pullback.runtime.sizes import round_up

SMALL_PADDING = 2**20  # elements


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    gain: float  # 1 / (1 - rate)


class Problem(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    sizes: tuple[int, ...]  # of the batch axes; see axes.py
    queries: int
    keys: int
    scale: float
    staged_biases: tuple[Matrices, ...]  # see fragments.py
    biases: tuple[Matrices, ...]  # read in place on every tile
    masks: tuple[Matrices, ...]
    key_biases: tuple[Matrices, ...]  # the same for all queries, and read only on edge tiles; see visit.py
    key_masks: tuple[Matrices, ...]  # the same for a group's heads too, so a hidden key is hidden from all its readers
    dropout: Dropout | None
    streams: Strides  # these number the matrices, each of which has a random stream of its own
    # The constants come last, as in Matrices.
    causal: tl.constexpr
    qk_size: tl.constexpr
    v_size: tl.constexpr
    tf32: tl.constexpr


class Setup(NamedTuple):
    """What the launchers decide about a call, and the script that they write."""

    script: Script
    call: Call
    axes: Axes
    plan: Plan

    def can_pad(self, matrices: int) -> bool:
        """Whether padding this many matrices of scores to whole tiles takes little memory beside the queries."""
        queries, keys, block = self.call.q.shape[-2], self.call.k.shape[-2], self.plan.block
        padding = matrices * (round_up(queries, block) * round_up(keys, block) - queries * keys)
        return padding <= max(self.call.q.numel() // 2, SMALL_PADDING)

    def stages(self, bias: Tensor) -> bool:
        """A copy of a pair bias pays when several matrices read it, or when its layout is scattered, as T5's is.

        One that differs for every matrix of a batch is as large as the scores, and is never copied.
        """
        if not is_pair_term(bias):
            return False
        sizes = self.axes.sizes_of(self.axes.matrices(bias))
        by_sample = any(varies(bias, axis) for axis in range(-bias.ndim, -3))
        pays = sizes != self.axes.sizes or (bias.stride(-1) != 1 and not by_sample)
        return pays and self.can_pad(math.prod(sizes))

    def problem(self, staged: Sequence[Matrices]) -> Problem:
        """`staged` holds the copies of the biases that this `stages`."""
        call, axes = self.call, self.axes
        in_place = [axes.term(bias) for bias in call.biases if not self.stages(bias)]
        biases, key_biases = _partition(in_place, lambda bias: bias.row is BROADCAST)
        masks, key_masks = _partition(map(axes.term, call.masks), lambda mask: mask.row is mask.batch[0] is BROADCAST)
        dropout = None
        if call.seed is not None:
            dropout = Dropout(call.seed, threshold_of(call.dropout), 1 / (1 - call.dropout))
        return Problem(
            q=axes.rows(call.q),
            k=axes.rows(call.k),
            v=axes.rows(call.v),
            sizes=axes.sizes,
            queries=call.q.shape[-2],
            keys=call.k.shape[-2],
            scale=call.scale,
            staged_biases=tuple(staged),
            biases=biases,
            masks=masks,
            key_biases=key_biases,
            key_masks=key_masks,
            dropout=dropout,
            streams=() if dropout is None else axes.counting(),
            causal=tl.constexpr(call.causal),
            qk_size=tl.constexpr(call.q.shape[-1]),
            v_size=tl.constexpr(call.v.shape[-1]),
            tf32=tl.constexpr(call.q.dtype == torch.float32 and allows_tf32()),
        )


def set_up(script: Script, call: Call, plan: Plan | None) -> Setup:
    """The tuner passes a `plan` of its own."""
    axes = axes_of(call)
    return Setup(script, call, axes, plan or plan_for(traits_of(call, axes), current_gpu()))


def traits_of(call: Call, axes: Axes) -> Traits:
    pair_bytes = sum(term.element_size() for term in (*call.biases, *call.masks) if is_pair_term(term))
    short = max(call.q.shape[-2], call.k.shape[-2]) <= SHORT
    return Traits(call.q.shape[-1], call.v.shape[-1], call.q.element_size(), pair_bytes, axes.shared > 1, short)


def _partition(terms: Iterable[Matrices], test: Callable[[Matrices], bool]) -> list[tuple[Matrices, ...]]:
    """Those that fail `test`, and those that pass."""
    parts: list[tuple[Matrices, ...]] = [(), ()]
    for term in terms:
        parts[test(term)] += (term,)
    return parts
