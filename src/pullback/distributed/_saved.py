"""A rank's rows of a table as a DTensor, for state dicts."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from pullback.distributed._plan import Place
from pullback.runtime._torch_compat import local_part, mesh_without_group
from pullback.runtime.state_dict_checks import misfit


class OneRanksRows:
    """An attribute that keeps its holder out of `torch.save` and pickle, which would lose the other ranks' rows."""

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "a file would get only this rank's rows of the sharded tables. Use pullback.distributed.save_checkpoint; "
            "or get_model_state_dict with full_state_dict=True, on all ranks"
        )

    def __deepcopy__(self, memo: object) -> "OneRanksRows":
        return self


ForkingPickler.register(OneRanksRows, lambda _: (OneRanksRows, ()))  # torch's async_save may use another process


class _OnOneRank(DTensor):
    """Its mesh is its owner alone. torch would gather it within that, and leave all other ranks an empty tensor.

    Stored pickles name this class.
    """

    everyone: DeviceMesh
    owner: int

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        whole = local_part(self)
        if self.everyone.get_local_rank() != self.owner:
            whole = whole.new_empty(self.shape)
        dist.broadcast(whole, group=self.everyone.get_group(), group_src=self.owner)
        return DTensor.from_local(whole, self.everyone, [Replicate()]).redistribute(placements=placements, **options)

    def __deepcopy__(self, memo: object) -> DTensor:
        return _marked(_placed(local_part(self).clone(), self.shape, self.owner, self.everyone), self.everyone)


def as_dtensor(own: Tensor, rows: int, place: Place, mesh: DeviceMesh) -> DTensor:
    return _marked(_placed(own, torch.Size((rows, *own.shape[1:])), place, mesh), mesh)


def _marked(tensor: DTensor, mesh: DeviceMesh) -> DTensor:
    if mesh.size() > 1:
        vars(tensor)["holds"] = OneRanksRows()
    return tensor


def _placed(own: Tensor, shape: torch.Size, place: Place, mesh: DeviceMesh) -> DTensor:
    if place == "rows":
        return DTensor.from_local(own.detach(), mesh, [Shard(0)], shape=shape, stride=(*shape[1:], 1))
    alone = mesh_without_group(mesh.device_type, mesh.mesh[place : place + 1])
    tensor = DTensor.from_local(own.detach(), alone, [Replicate()], shape=shape, stride=(*shape[1:], 1))
    tensor.__class__ = _OnOneRank
    assert isinstance(tensor, _OnOneRank)
    tensor.everyone, tensor.owner = mesh, place
    return tensor


def is_placed(tensor: DTensor, place: Place, mesh: DeviceMesh) -> bool:
    """Raises if it has the right placement but came from another rank, as through a file."""
    ranks = mesh.mesh.tolist()
    expected = (ranks, (Shard(0),)) if place == "rows" else ([ranks[place]], (Replicate(),))
    if (tensor.device_mesh.mesh.tolist(), tuple(tensor.placements)) != expected:
        return False
    coordinate = tensor.device_mesh.get_coordinate()  # a mesh keeps that of the rank which made it
    holder, rank = expected[0][coordinate[0]] if coordinate else None, dist.get_rank()
    if holder != (rank if rank in expected[0] else None):
        raise misfit(
            f"it holds the rows that another rank had, not those of rank {rank}. torch.save keeps one rank's rows "
            "only, so use pullback.distributed.save_checkpoint"
        )
    return True
