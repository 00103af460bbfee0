"""(layout, GPU) -> how each kernel is launched."""

from typing import Any, NamedTuple

from pullback.runtime.device import Gpu
from pullback.runtime.sizes import next_power_of_two


class SoftmaxTiles(NamedTuple):
    elements: int  # that a program holds at once
    warps: int


class MatmulTiles(NamedTuple):
    tile: int
    step: int
    width: int  # along the axis that the layout does not describe
    warps: int = 4
    stages: int = 3
    most_steps: int = 0  # if not 0, in place of `most_steps_for`

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def softmax_tiles(gpu: Gpu) -> SoftmaxTiles:
    return SoftmaxTiles(1024, 1) if gpu.backend == "interpreter" else SoftmaxTiles(4096, 4)


def matmul_tiles(makes_sparse: bool, width: int, itemsize: int, gpu: Gpu) -> MatmulTiles:
    width = max(next_power_of_two(width), 16)
    if gpu.backend == "interpreter":
        return MatmulTiles(32, 32, min(width, 32))
    if gpu.operand_size(itemsize) > 2:  # exact products use no matrix unit
        return MatmulTiles(32, 32, min(width, 32 if makes_sparse else 64), stages=2)
    if makes_sparse:  # cutting a walk that only stores costs nothing
        return MatmulTiles(64, 64, min(width, 128), stages=2, most_steps=8)
    # Half the stages go to fetching where the tiles lie.
    return MatmulTiles(64, 64, min(width, 128), stages=5 if gpu.is_hopper else 2)
