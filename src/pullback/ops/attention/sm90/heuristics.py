"""Which calls the Hopper kernel serves, and how it is launched for them.

The rule: a call goes there if the kernel has its features, and is expected to win by a tenth.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pullback.ops.attention.call import is_pair_term, varies
from pullback.ops.attention.common.params import Setup
from pullback.ops.attention.triton.heuristics import Kernel
from pullback.runtime.device import current_gpu
from pullback.runtime.plan import forget_plans, is_aligned
from pullback.runtime.selftest import may_run
from pullback.runtime.sizes import ceil_div

ROWS = 64  # of a consumer
LEAST_GAIN = 1.1
START_UP = 0.15  # of a job's time
SECTION_BYTES = 2**25  # of k and v, that L2 can hold


class Tiles(NamedTuple):
    step: int
    matrices: int
    consumers: int
    stages: int
    owned_stages: int = 2


# By the width of a head and the kind of bias: tiles, with their gain over the portable kernel when they fill the GPU.
_BACKWARD_128: dict[Kernel, dict[Tiles, float]] = {
    "queries": {Tiles(64, 1, 2, 3): 1.17},
    "keys": {Tiles(64, 1, 2, 3): 1.17},
}
_TUNED: dict[tuple[int, str], dict[Kernel, dict[Tiles, float]]] = {
    (32, "pair"): {
        "forward": {Tiles(64, 2, 3, 4): 1.16},
        "queries": {Tiles(32, 4, 2, 4): 1.16, Tiles(32, 2, 3, 4): 1.13},
        "keys": {Tiles(64, 1, 3, 4): 1.16, Tiles(64, 2, 2, 4): 1.15},
    },
    (64, "pair"): {
        "forward": {Tiles(64, 1, 3, 4): 1.2, Tiles(64, 2, 2, 3): 1.19},
        "queries": {Tiles(32, 2, 2, 4): 1.24},
        "keys": {Tiles(64, 1, 3, 3): 1.24, Tiles(64, 1, 2, 4): 1.21},
    },
    (128, "none"): {"forward": {Tiles(128, 1, 3, 2): 1.38, Tiles(128, 1, 2, 2): 1.25}, **_BACKWARD_128},
    (128, "key"): {"forward": {Tiles(128, 1, 2, 2): 1.38}, **_BACKWARD_128},
}
_forced: int | None = None


def width_of(size: int) -> int:
    """Copies pad a head with zeros."""
    return 32 if size <= 32 else 64 if size <= 64 else 128


def tiles_for(setup: Setup, kernel: Kernel, *others: Tensor) -> Tiles | None:
    """None if the portable kernel is to run. `others` are the tensors with rows, besides q, k and v."""
    call = setup.call
    kind = "pair" if any(map(is_pair_term, call.biases)) else "key" if call.biases else "none"
    tuned = _TUNED.get((width_of(call.q.shape[-1]), kind))
    if tuned is None or not (current_gpu().is_hopper and _has_features(setup)):
        return None
    # A stride of 0 within one copy works, but is not documented.
    if not all(can_copy(own) and 0 not in own.stride() for own in (call.q, call.k, call.v, *others)):
        return None
    if _forced is not None:
        return list(tuned[kernel])[_forced % len(tuned[kernel])]
    gain, tiles = max((gain * _fill(setup, kernel, tiles), tiles) for tiles, gain in tuned[kernel].items())
    return tiles if pays(setup, gain) and may_run("hopper") else None


@contextlib.contextmanager
def forcing(choice: int) -> Iterator[None]:
    """Every call that the kernel can serve goes there, however small, with the first (0) or second of its tiles."""
    global _forced
    _forced = choice
    forget_plans()
    try:
        yield
    finally:
        _forced = None
        forget_plans()


def pays(setup: Setup, gain: float) -> bool:
    """The gains hold unless walks are short, or the portable kernel would pad a head much less."""
    size = setup.call.q.shape[-1]
    is_long = min(setup.call.shape[-2:]) > (256 if size <= 32 else 192)
    return gain >= LEAST_GAIN and is_long and size > width_of(size) * 5 // 8


def can_copy(tensor: Tensor) -> bool:
    """A bulk copy takes contiguous rows that start at multiples of 16 bytes."""
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return tensor.stride(-1) == 1 and is_aligned(tensor) and not any(own * tensor.itemsize % 16 for own in steps)


def three_axes(sizes: tuple[int, ...]) -> list[int | None]:
    """The batch axes that a descriptor has: the inner one second, and the group first if there is one."""
    rest: list[int | None] = [axis for axis, size in enumerate(sizes) if size > 1 and axis != 1]
    first, last = (*rest, None)[:2] if sizes[0] > 1 else (None, None, *rest)[-2:]
    return [first, 1, last]


def _has_features(setup: Setup) -> bool:
    call, axes = setup.call, setup.axes
    others = call.seed, call.softcap, call.sinks, call.slopes, call.layout, call.query_bounds
    if any(own is not None for own in others) or call.bits or setup.compacts:
        return False
    if call.q.itemsize != 2 or call.q.shape[-1] % 8 or not call.q.shape[-1] == call.v.shape[-1] <= 128:
        return False
    pairs = [bias for bias in call.biases if is_pair_term(bias)]
    if pairs and not (len(pairs) == 1 and axes.shared and pairs[0].dtype in (torch.float16, torch.bfloat16)):
        return False
    if len(call.biases) > len(pairs) + 1:  # their sum would round otherwise than in the portable kernels
        return False
    for bias in call.biases:
        is_by_key = varies(bias, -1) and (bias.ndim < 2 or bias.shape[-2] == 1)
        if not is_pair_term(bias) and not (is_by_key and (not varies(bias, -3) or bias.shape[-3] == call.k.shape[-3])):
            return False
    chosen = math.prod(axes.sizes[axis] for axis in three_axes(axes.sizes) if axis is not None)
    # Offsets into the vectors and sums have 32 bits.
    longest = max(chosen * (max(call.shape[-2:]) + 128) * 3, *(4 * bias.numel() for bias in pairs), 0)
    return chosen == math.prod(axes.sizes) and longest < 2**31


def _fill(setup: Setup, kernel: Kernel, tiles: Tiles) -> float:
    """The share of all processors' rows that exist. An idle consumer leaves its turns to the others."""
    (group, inner, *rest), processors = setup.axes.sizes, current_gpu().sms
    length, others = (
        setup.call.shape[-1 if kernel == "keys" else -2],
        math.prod(rest) * (1 if kernel == "keys" else group),
    )
    each = ceil_div(length, ROWS * tiles.consumers)
    jobs, rows = (
        each * ceil_div(inner, tiles.matrices) * others,
        (ceil_div(length, ROWS) / each + tiles.consumers) * ROWS / 2,
    )
    # Jobs of many lengths end together.
    waves = max(jobs / processors, 2) if setup.call.has_band else ceil_div(jobs, processors)
    return length * inner * others / ((waves + START_UP) * processors * rows * tiles.matrices)
