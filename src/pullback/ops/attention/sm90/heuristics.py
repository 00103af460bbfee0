"""(call, GPU) -> the sm90 kernel's configuration, and its expected gain over the `triton` backend."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from pullback.ops.attention.call import Call, is_pair_term
from pullback.ops.attention.common.params import Setup
from pullback.runtime.device import current_gpu
from pullback.runtime.plan import is_aligned
from pullback.runtime.sizes import ceil_div

ROWS = 64  # of a consumer
START_UP = 0.15  # of a work tile's time
SECTION_BYTES = 2**25  # of k and v, that L2 can hold


Kernel = Literal["fwd", "bwd_dq", "bwd_dkdv"]


class Config(NamedTuple):
    step: int  # streamed rows
    matrices: int  # in a batch group
    consumers: int
    stages: int
    stationary_stages: int = 2


# By the width of a head and the kind of bias: configs, with their measured gain when they fill the GPU.
_BACKWARD_128: dict[Kernel, dict[Config, float]] = {
    "bwd_dq": {Config(64, 1, 2, 3): 1.17},
    "bwd_dkdv": {Config(64, 1, 2, 3): 1.17},
}
_TUNED: dict[tuple[int, str], dict[Kernel, dict[Config, float]]] = {
    (32, "pair"): {
        "fwd": {Config(64, 2, 3, 4): 1.16},
        "bwd_dq": {Config(32, 4, 2, 4): 1.16, Config(32, 2, 3, 4): 1.13},
        "bwd_dkdv": {Config(64, 1, 3, 4): 1.16, Config(64, 2, 2, 4): 1.15},
    },
    (64, "pair"): {
        "fwd": {Config(64, 1, 3, 4): 1.2, Config(64, 2, 2, 3): 1.19},
        "bwd_dq": {Config(32, 2, 2, 4): 1.24},
        "bwd_dkdv": {Config(64, 1, 3, 3): 1.24, Config(64, 1, 2, 4): 1.21},
    },
    (128, "none"): {"fwd": {Config(128, 1, 3, 2): 1.38, Config(128, 1, 2, 2): 1.25}, **_BACKWARD_128},
    (128, "key"): {"fwd": {Config(128, 1, 2, 2): 1.38}, **_BACKWARD_128},
}


def width_of(size: int) -> int:
    """TMA pads a head with zeros."""
    return 32 if size <= 32 else 64 if size <= 64 else 128


def bias_kind(call: Call) -> str:
    return "pair" if any(map(is_pair_term, call.biases)) else "key" if call.biases else "none"


def tuned_for(call: Call) -> dict[Kernel, dict[Config, float]]:
    """Empty if the kernel has not been tuned for such a call."""
    return _TUNED.get((width_of(call.q.shape[-1]), bias_kind(call)), {})


def best_config(setup: Setup, kernel: Kernel) -> tuple[float, Config]:
    """With its expected gain."""
    return max((gain * _fill(setup, kernel, config), config) for config, gain in tuned_for(setup.call)[kernel].items())


def can_copy(tensor: Tensor) -> bool:
    """TMA takes contiguous rows that start at multiples of 16 bytes."""
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return tensor.stride(-1) == 1 and is_aligned(tensor) and not any(own * tensor.itemsize % 16 for own in steps)


def three_axes(sizes: tuple[int, ...]) -> list[int | None]:
    """The batch axes that a descriptor has: the inner one second, and the group first if there is one."""
    rest: list[int | None] = [axis for axis, size in enumerate(sizes) if size > 1 and axis != 1]
    first, last = (*rest, None)[:2] if sizes[0] > 1 else (None, None, *rest)[-2:]
    return [first, 1, last]


def _fill(setup: Setup, kernel: Kernel, config: Config) -> float:
    """The share of all SMs' rows that exist. An idle consumer leaves its turns to the others."""
    (group, inner, *rest), sms = setup.axes.sizes, current_gpu().sms
    length, others = (
        setup.call.shape[-1 if kernel == "bwd_dkdv" else -2],
        math.prod(rest) * (1 if kernel == "bwd_dkdv" else group),
    )
    each = ceil_div(length, ROWS * config.consumers)
    work_tiles, rows = (
        each * ceil_div(inner, config.matrices) * others,
        (ceil_div(length, ROWS) / each + config.consumers) * ROWS / 2,
    )
    # Work tiles of many lengths end together.
    waves = max(work_tiles / sms, 2) if setup.call.has_window else ceil_div(work_tiles, sms)
    return length * inner * others / ((waves + START_UP) * sms * rows * config.matrices)


def kernel_name(kernel: str) -> str:
    return f"pullback_attn_{kernel}_sm90"
