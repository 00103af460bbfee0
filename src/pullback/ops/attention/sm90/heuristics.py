"""(call, GPU) -> the sm90 kernel's configuration, and its expected gain over the `triton` backend."""

import functools
import math

from torch import Tensor

from pullback.ops.attention.call import Call, is_pair_term
from pullback.ops.attention.common.batch_axes import axes_of
from pullback.ops.attention.common.params import Kernel, Setup
from pullback.ops.attention.sm90.tuned import TUNED, Config, Kind
from pullback.runtime.device import current_gpu
from pullback.runtime.plan import is_aligned
from pullback.runtime.sizes import ceil_div, round_up

ROWS = 64  # of a consumer
START_UP = 0.15  # of a work tile's time
SECTION_BYTES = 2**25  # of k and v, that L2 can hold
SHARED_MEMORY = 233472  # of an SM
RESERVED = 1024 + 768  # of a program's: by CUDA; and for barriers, the queue and the consumers' arguments


# By the width of a head: the (step, matrices, consumers) that a consumer's registers can hold, the likeliest first.
_TILES: dict[int, dict[Kernel, list[tuple[int, int, int]]]] = {
    32: {
        "fwd": [(64, 2, 3), (128, 1, 3), (64, 1, 3), (64, 2, 2)],
        "bwd_dq": [(32, 4, 2), (32, 2, 3), (64, 1, 3), (64, 2, 2), (64, 1, 2)],
        "bwd_dkdv": [(64, 1, 3), (64, 2, 2), (64, 1, 2)],
    },
    64: {
        "fwd": [(128, 1, 3), (64, 1, 3), (128, 1, 2), (64, 2, 2), (64, 1, 2)],
        "bwd_dq": [(32, 2, 2), (64, 1, 3), (128, 1, 2), (64, 1, 2)],
        "bwd_dkdv": [(64, 1, 3), (64, 1, 2), (32, 1, 3)],
    },
    128: {
        "fwd": [(128, 1, 3), (128, 1, 2), (64, 1, 2)],
        "bwd_dq": [(64, 1, 2), (32, 1, 2)],
        "bwd_dkdv": [(64, 1, 2), (32, 1, 2)],
    },
    256: {"fwd": [(64, 1, 2), (32, 1, 2)], "bwd_dq": [(32, 1, 2)], "bwd_dkdv": [(32, 1, 2)]},
}


def width_of(size: int) -> int:
    """TMA pads a head with zeros."""
    return 32 if size <= 32 else 64 if size <= 64 else 128 if size <= 128 else 256


def are_apart(call: Call) -> bool:
    """Whether dv and dk take a launch each, because a consumer's registers cannot hold both."""
    return call.q.shape[-1] > 128


def _pair_bytes(call: Call) -> int:
    return sum(bias.itemsize for bias in call.biases if is_pair_term(bias))


def kind_of(call: Call) -> Kind:
    features = call.seed is not None, call.is_varlen, call.block_size
    kind = Kind(width_of(call.q.shape[-1]), "none", _pair_bytes(call), *features)
    if kind.bias_bytes:
        return kind._replace(bias="shared" if axes_of(call).shared else "full")
    return kind._replace(bias="key-only") if call.biases else kind


def tuned_for(call: Call) -> dict[Kernel, dict[Config, float]]:
    """Empty if the kernel has not been timed on such a call, or gained nothing."""
    return TUNED.get(kind_of(call), {})


def candidates(call: Call, kernel: Kernel) -> list[Config]:
    """For the tuner: each tile with the deepest pipeline that fits. A shallow one may also trade a stationary stage."""
    found, width = [], width_of(call.q.shape[-1])
    for step, matrices, consumers in _TILES[width][kernel]:
        if call.selection is not None:
            step, consumers = min(step, call.block_size), call.block_size // ROWS
        # A batch group exists to share a pair bias, whose tile leaves no registers for a long step.
        if (step > ROWS and _pair_bytes(call)) or (matrices > 1 and not axes_of(call).shared):
            continue
        # Nor do dropout's words, where a third consumer or the widest sums have taken their share.
        is_tight = consumers == 3 or (kernel == "bwd_dkdv" and width >= 128)
        if call.seed is not None and is_tight and step * matrices > (32 if kernel == "bwd_dkdv" else 64):
            continue
        tile = functools.partial(Config, step, matrices, consumers)
        choices = [tile(4)], [tile(3)], [tile(2), tile(3, 1)], [tile(2, 1)]
        found += next(filter(None, ([own for own in choice if fits(own, kernel, call)] for choice in choices)), [])
    return list(dict.fromkeys(found))


def fits(config: Config, kernel: Kernel, call: Call) -> bool:
    return (shared_memory(config, kernel, call) + RESERVED) * config.programs <= SHARED_MEMORY


def shared_memory(config: Config, kernel: Kernel, call: Call) -> int:
    """In bytes, for the buffers of `pipeline.py`."""
    row = config.matrices * width_of(call.q.shape[-1]) * call.q.itemsize
    stationary = config.consumers * ROWS * row * (1 if kernel == "fwd" else 2)
    terms = 4 * config.matrices * (3 if kernel == "bwd_dkdv" else 1)
    streamed = config.step * (2 * row + terms + config.consumers * ROWS * _pair_bytes(call))
    return config.stationary_stages * stationary + config.stages * streamed


def gains_for(call: Call, kernel: Kernel) -> dict[Config, float]:
    """A call that has not been timed gains nothing, so only an override brings it here."""
    return tuned_for(call).get(kernel) or dict.fromkeys(candidates(call, kernel), 0.0)


def best_config(setup: Setup, kernel: Kernel) -> tuple[float, Config]:
    """With its expected gain."""
    gains = {config: gain * fill(setup, kernel, config) for config, gain in gains_for(setup.call, kernel).items()}
    # The other backend's tiles have as many rows as a consumer's.
    length = setup.call.shape[-1 if kernel == "bwd_dkdv" else -2]
    others_fill = 1 if setup.call.is_varlen else length / round_up(length, ROWS)
    return max(gains.values()) / others_fill, max(gains, key=gains.__getitem__)


def can_copy(tensor: Tensor) -> bool:
    """TMA takes contiguous rows that start at multiples of 16 bytes."""
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return tensor.stride(-1) == 1 and is_aligned(tensor) and not any(own * tensor.itemsize % 16 for own in steps)


def three_axes(sizes: tuple[int, ...]) -> list[int | None]:
    """The batch axes that a descriptor has: the inner one second, and the group first if there is one."""
    rest: list[int | None] = [axis for axis, size in enumerate(sizes) if size > 1 and axis != 1]
    first, last = (*rest, None)[:2] if sizes[0] > 1 else (None, None, *rest)[-2:]
    return [first, 1, last]


def mean_lengths(call: Call) -> tuple[int, int]:
    """Of the queries and the keys."""
    sequences = math.prod(call.shape[:-3]) if call.is_varlen else 1
    return ceil_div(call.q.shape[-2], sequences), ceil_div(call.k.shape[-2], sequences)


def has_long_lists(setup: Setup, config: Config) -> bool:
    """Whether the inverted list of a block that all queries choose would outlast the rest. It is not split."""
    lists, programs = setup.call.selection, current_gpu().sms * config.programs
    return lists is not None and math.prod(setup.axes.sizes[1:]) * lists.shape[-1] < programs


def fill(setup: Setup, kernel: Kernel, config: Config) -> float:
    """The share of all SMs' rows that exist. An idle consumer leaves its turns to the others."""
    (group, inner, *rest), sms = setup.axes.sizes, current_gpu().sms * config.programs
    length, others = (
        mean_lengths(setup.call)[kernel == "bwd_dkdv"],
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
