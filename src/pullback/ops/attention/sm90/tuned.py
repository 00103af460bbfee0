"""The sm90 kernel's configs for each kind of call, with their gain over the `triton` backend when they fill the GPU.

`python -m pullback.bench.tune` measured them on an H200. A backward kernel's gain is that of the whole pass.
"""

from typing import Literal, NamedTuple

from pullback.ops.attention.common.params import KERNELS, Kernel


class Config(NamedTuple):
    step: int  # streamed rows
    matrices: int  # in a batch group
    consumers: int
    stages: int
    stationary_stages: int = 2

    @property
    def programs(self) -> int:
        """On an SM."""
        return 2 if self.consumers == 1 else 1


class Kind(NamedTuple):
    width: int  # to which a head is padded
    bias: Literal["none", "key-only", "shared", "full"] = "none"
    bias_bytes: int = 0  # of a shared or full one
    has_dropout: bool = False
    is_varlen: bool = False
    block: int = 0  # of a selection

    def __str__(self) -> str:
        bits = f" {8 * self.bias_bytes}-bit" * (self.bias_bytes > 0)
        bias = "no bias" if self.bias == "none" else f"a {self.bias}{bits} bias"
        chosen = f", and chosen blocks of {self.block}" * (self.block > 0)
        return ("packed sequences" if self.is_varlen else bias) + ", and dropout" * self.has_dropout + chosen


def _gains(*of_kernels: dict[tuple[int, ...], float]) -> dict[Kernel, dict[Config, float]]:
    return {
        kernel: {Config(*config): gain for config, gain in gains.items()}
        for kernel, gains in zip(KERNELS, of_kernels, strict=True)
    }


TUNED = {
    Kind(32, "shared", 2): _gains(
        {(64, 2, 3, 4): 1.13, (64, 2, 2, 4): 1.08},
        {(32, 4, 2, 4): 1.33, (32, 2, 3, 4): 1.22},
        {(64, 1, 3, 4): 1.3, (64, 2, 2, 4): 1.3},
    ),
    Kind(32, "shared", 4): _gains(
        {(64, 2, 3, 2): 1.26, (64, 2, 2, 4): 1.19}, {(32, 4, 2, 3): 1.27}, {(64, 2, 2, 3): 1.27, (64, 1, 3, 3): 1.25}
    ),
    Kind(32, "shared", 2, has_dropout=True): _gains(
        {(64, 1, 3, 4): 1.12}, {(32, 2, 2, 4): 1.21}, {(64, 1, 2, 4): 1.18}
    ),
    Kind(32, "full", 2): _gains({(64, 1, 3, 4): 1.1}, {(64, 1, 2, 4): 1.5}, {(64, 1, 2, 4): 1.5}),
    Kind(64): _gains(
        {(128, 1, 3, 4): 1.1}, {(64, 1, 3, 4): 1.19, (128, 1, 2, 4): 1.16}, {(64, 1, 3, 4): 1.19, (64, 1, 2, 4): 1.15}
    ),
    Kind(64, is_varlen=True): _gains({(64, 1, 3, 4): 1.1}, {(128, 1, 2, 4): 1.25}, {(64, 1, 3, 4): 1.28}),
    Kind(64, has_dropout=True): _gains({(64, 1, 2, 4): 1.02}, {(64, 1, 2, 4): 1.26}, {(64, 1, 2, 4): 1.26}),
    Kind(64, "key-only"): _gains({(128, 1, 3, 4): 1.27}, {(128, 1, 2, 4): 1.28}, {(64, 1, 2, 4): 1.28}),
    Kind(64, "shared", 2): _gains(
        {(64, 1, 3, 4): 1.24, (64, 2, 2, 3): 1.23}, {(32, 2, 2, 4): 1.35}, {(64, 1, 2, 4): 1.33}
    ),
    Kind(64, "shared", 4): _gains({(64, 2, 2, 2): 1.65}, {(32, 2, 2, 3): 1.4}, {(64, 1, 2, 3): 1.4}),
    Kind(64, "shared", 2, has_dropout=True): _gains({(64, 1, 2, 4): 1.17}, {(32, 2, 2, 4): 1.33}, {(64, 1, 2, 4): 1.3}),
    Kind(64, "shared", 4, has_dropout=True): _gains({(64, 1, 2, 4): 1.47}, {(32, 2, 2, 3): 1.3}, {(64, 1, 2, 3): 1.29}),
    Kind(64, "full", 2): _gains(
        {(64, 1, 3, 4): 1.23, (64, 1, 2, 4): 1.15}, {(64, 1, 2, 4): 1.41}, {(64, 1, 2, 4): 1.41}
    ),
    Kind(64, "full", 4): _gains({(64, 1, 2, 4): 1.36}, {(64, 1, 2, 3): 1.65}, {(64, 1, 2, 3): 1.65}),
    Kind(64, "full", 2, has_dropout=True): _gains({(64, 1, 2, 4): 1.37}, {(64, 1, 2, 4): 1.37}, {(64, 1, 2, 4): 1.37}),
    Kind(128): _gains({(128, 1, 3, 2): 1.42, (128, 1, 2, 2): 1.27}, {(64, 1, 2, 3): 1.3}, {(64, 1, 2, 3): 1.3}),
    Kind(128, is_varlen=True): _gains(
        {(128, 1, 3, 2): 1.44, (128, 1, 2, 2): 1.38}, {(64, 1, 2, 3): 1.4}, {(64, 1, 2, 3): 1.4}
    ),
    Kind(128, has_dropout=True): _gains({(64, 1, 2, 4): 1.15}, {(64, 1, 2, 3): 1.19}, {(32, 1, 2, 4): 1.19}),
    Kind(128, "key-only"): _gains(
        {(128, 1, 3, 2): 1.45, (128, 1, 2, 2): 1.26}, {(64, 1, 2, 3): 1.3}, {(64, 1, 2, 3): 1.3}
    ),
    Kind(128, "shared", 2): _gains({(64, 1, 2, 3): 1.29}, {(64, 1, 2, 3, 1): 1.45}, {(64, 1, 2, 2): 1.43}),
    Kind(128, "full", 2): _gains({(64, 1, 2, 3): 1.9}, {(64, 1, 2, 3, 1): 1.45}, {(64, 1, 2, 2): 1.45}),
    Kind(64, block=64): _gains({(64, 1, 1, 4): 1.08}, {(64, 1, 1, 4): 1.3}, {(64, 1, 1, 4): 1.3}),
    Kind(64, block=128): _gains({(128, 1, 2, 4): 1.15}, {(128, 1, 2, 4): 1.27}, {(64, 1, 2, 4): 1.27}),
    Kind(128, block=64): _gains({(64, 1, 1, 3, 1): 1.34}, {(64, 1, 1, 2, 1): 1.29}, {(64, 1, 1, 2, 1): 1.29}),
    Kind(128, block=128): _gains({(128, 1, 2, 2): 1.39}, {(64, 1, 2, 3): 1.35}, {(64, 1, 2, 3): 1.35}),
    Kind(256): _gains({(64, 1, 2, 2, 1): 1.33}, {(32, 1, 2, 3, 1): 1.6}, {(32, 1, 2, 3, 1): 1.6}),
}
