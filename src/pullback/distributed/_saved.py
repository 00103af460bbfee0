"""A rank's rows of a table as a DTensor, for state dicts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from pullback.distributed._plan import Place


class _OnOneRank(DTensor):
    """Its mesh is its owner alone. torch would gather it within that, and leave all other ranks an empty tensor."""

    everyone: DeviceMesh
    owner: int

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        whole = self._local_tensor
        if self.everyone.get_local_rank() != self.owner:
            whole = whole.new_empty(self.shape)
        dist.broadcast(whole, group=self.everyone.get_group(), group_src=self.owner)
        return DTensor.from_local(whole, self.everyone, [Replicate()]).redistribute(placements=placements, **options)


def as_dtensor(own: Tensor, rows: int, place: Place, mesh: DeviceMesh) -> DTensor:
    shape = torch.Size((rows, *own.shape[1:]))
    if place == "rows":
        return DTensor.from_local(own.detach(), mesh, [Shard(0)], shape=shape, stride=(*shape[1:], 1))
    alone = DeviceMesh(mesh.device_type, mesh.mesh[place : place + 1], _init_backend=False)  # no process group
    tensor = DTensor.from_local(own.detach(), alone, [Replicate()], shape=shape, stride=(*shape[1:], 1))
    tensor.__class__ = _OnOneRank
    assert isinstance(tensor, _OnOneRank)
    tensor.everyone, tensor.owner = mesh, place
    return tensor


def is_placed(tensor: DTensor, place: Place, mesh: DeviceMesh) -> bool:
    ranks = mesh.mesh.tolist()
    expected = (ranks, (Shard(0),)) if place == "rows" else ([ranks[place]], (Replicate(),))
    return (tensor.device_mesh.mesh.tolist(), tuple(tensor.placements)) == expected
