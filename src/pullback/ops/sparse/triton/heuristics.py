"""(call, GPU) -> launch configurations."""

from typing import Any, NamedTuple

from pullback.runtime.device import Gpu
from pullback.runtime.sizes import next_power_of_two


class SoftmaxConfig(NamedTuple):
    elements: int  # that a program holds at once
    warps: int


class MatmulConfig(NamedTuple):
    tile: int  # stationary
    step: int  # streamed
    width: int  # along the dense axis, which the layout does not describe
    warps: int = 4
    stages: int = 3
    most_steps: int = 0  # if not 0, in place of `most_steps_for`

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def softmax_config(gpu: Gpu) -> SoftmaxConfig:
    return SoftmaxConfig(1024, 1) if gpu.backend == "interpreter" else SoftmaxConfig(4096, 4)


def matmul_config(is_sdd: bool, width: int, itemsize: int, gpu: Gpu) -> MatmulConfig:
    width = max(next_power_of_two(width), 16)
    if gpu.backend == "interpreter":
        return MatmulConfig(32, 32, min(width, 32))
    if gpu.operand_size(itemsize) > 2:  # IEEE fp32 uses no tensor cores
        return MatmulConfig(32, 32, min(width, 32 if is_sdd else 64), stages=2)
    if is_sdd:  # its mainloop has no accumulator, so splitting it needs no combine
        return MatmulConfig(64, 64, min(width, 128), stages=2, most_steps=8)
    # Half the pipeline's stages go to prefetching the tiles' indices.
    return MatmulConfig(64, 64, min(width, 128), stages=5 if gpu.is_hopper else 2)
