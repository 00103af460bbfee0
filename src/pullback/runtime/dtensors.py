"""Operators on DTensors. Where the work divides along an axis, each rank runs the plain operator on its own part.

Any other placement is replicated first, as DTensor does for torch's operators. A tensor that all parts read gets the
sum of their gradients. torch.distributed.tensor is slow to import, and is already there if a DTensor is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

AxisOf = Callable[[int], int | None]


def is_dtensor(value: object) -> bool:
    return type(value) is not Tensor and hasattr(value, "device_mesh")


class Division(NamedTuple):
    mesh: Any
    axes: tuple[int | None, ...]  # for each dimension of the mesh, the axis that it divides, counted from the front

    @staticmethod
    def of(tensor: Any, divides: Callable[[int, int], bool]) -> "Division":
        """As `tensor` is sharded, along the axes for which `divides(axis, parts)` holds."""
        from torch.distributed.tensor import Shard

        mesh = tensor.device_mesh
        axes = [own.dim if type(own) is Shard else None for own in tensor.placements]
        parts = dict.fromkeys(axes, 1)
        for dimension, axis in enumerate(axes):
            parts[axis] *= mesh.size(dimension)
        return Division(
            mesh, tuple([axis if axis is not None and divides(axis, parts[axis]) else None for axis in axes])
        )

    @property
    def part(self) -> int:
        """A number that ranks share if they do the same work."""
        number = 0
        for dimension, axis in enumerate(self.axes):
            if axis is not None:
                number = number * self.mesh.size(dimension) + self.mesh.get_local_rank(dimension)
        return number

    def span(self, axis: int, size: int) -> range:
        """This rank's part of an axis."""
        span = range(size)
        for dimension in [dimension for dimension, own in enumerate(self.axes) if own == axis]:
            each, rank = -(-len(span) // self.mesh.size(dimension)), self.mesh.get_local_rank(dimension)
            span = span[rank * each : (rank + 1) * each]
        return span

    def local(self, name: str, tensor: Any, axis_of: AxisOf = lambda axis: axis) -> Tensor:
        """`axis_of` gives the tensor's own axis for one that is divided, or None if it has none."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        if not is_dtensor(tensor):  # the same on every rank
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * len(self.axes))
        elif tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} must be on the others' mesh, {self.mesh}, but is on {tensor.device_mesh}")
        own = [None if axis is None else axis_of(axis) for axis in self.axes]
        placements = [Replicate() if axis is None else Shard(axis) for axis in own]
        summed = [axis is not None and kept is None for axis, kept in zip(self.axes, own, strict=True)]
        gradient = [Partial() if sums else placement for sums, placement in zip(summed, placements, strict=True)]
        local: Tensor = tensor.redistribute(placements=placements).to_local(grad_placements=gradient)
        return local

    def joined(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Replicate() if axis is None else Shard(axis) for axis in self.axes]
        strides, step = [0] * local.ndim, 1
        for axis in sorted(range(local.ndim), key=lambda axis: (local.stride(axis), -axis)):
            strides[axis], step = step, step * max(shape[axis], 1)
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def over_batch(function: Callable[..., Tensor], data: Tensor, **shared: Tensor | None) -> Tensor:
    """`function(data, *shared)`, whose result's first axis is the data's."""
    if is_dtensor(data):
        division = Division.of(data, lambda axis, parts: axis == 0)
    else:
        division = Division.of(next(filter(is_dtensor, shared.values())), lambda axis, parts: False)
    others = [None if own is None else division.local(name, own, lambda axis: None) for name, own in shared.items()]
    result = function(division.local("the input", data), *others)
    return division.joined(result, (data.shape[0], *result.shape[1:]))
