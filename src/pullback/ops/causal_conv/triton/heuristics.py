"""(call, GPU) -> launch configurations. They were tuned on an H200, for filters of 4 taps."""

from typing import NamedTuple

from pullback.ops.causal_conv.call import CausalConvolution
from pullback.ops.conv.memory_format import is_channels_last
from pullback.runtime.device import INTERPRETER, Gpu

WARPS = 4
PROGRAMS_PER_SM = 32  # several waves of them, so that the last costs little


class Config(NamedTuple):
    """A tile is `[channels, runs]`. Each of its elements stands for a *run* of consecutive tokens, in registers."""

    channels: int
    runs: int
    tokens: int  # in a run
    channels_last: bool
    programs: int  # about
    vector: int = 2  # of channels last, for each thread


def threads_of(gpu: Gpu) -> int:
    return 4 if gpu == INTERPRETER else gpu.threads(WARPS)


def sequence_config(call: CausalConvolution, gpu: Gpu, is_forward: bool) -> Config:
    """Threads lie along the axis that is contiguous. Channels first, a run is one 16-byte load."""
    threads, channels_last, programs = threads_of(gpu), is_channels_last(call.x), PROGRAMS_PER_SM * gpu.sms
    if gpu == INTERPRETER:
        return Config(4, 2, 8, channels_last, programs=3)
    if channels_last:
        # The backward has no registers for wider vectors, and each of its programs leaves partial sums.
        is_light = is_forward and call.weight.shape[1] <= 4 and call.documents is None
        vector = 4 if is_light else 2
        return Config(vector * threads, 1, 8, True, programs if is_forward else programs // 4, vector)
    runs = threads if call.x.shape[2] > 4 * threads else 32 if call.x.shape[2] > 64 else 4
    return Config(threads // runs, runs, 8, False, programs)
