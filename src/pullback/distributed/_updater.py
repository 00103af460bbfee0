"""An optimizer's state for one rank's shards, kept in step with the other ranks'."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pullback.distributed._collectives import check_host_memory_together, gathered
from pullback.optim._kept import NOWHERE, Kept, Reach
from pullback.optim._kept_gradient import KeptGradient
from pullback.optim._updater import Gradients, Updater


class ShardUpdater(Updater):
    """`stand_in` is the one parameter that an enclosing model sees. Its `grad` stands for all the shards'."""

    def __init__(self, mesh: DeviceMesh, stand_in: Tensor, *arguments: Any) -> None:
        *arguments, replicated = arguments  # type: ignore[assignment]
        if replicated not in (None, False):
            raise ValueError(f"replicated must be None for sharded tables, but got {replicated}")
        super().__init__(*arguments, False)  # type: ignore[call-arg]
        self._mesh, self._stand_in, self._reach = mesh, stand_in, NOWHERE
        self._stand_ins = (stand_in,)
        kinds = gathered((self.rule.name, repr(self.groups), f"in_backward={self.in_backward}"), mesh.get_group())
        if other := next((own for own in kinds if own != kinds[0]), None):
            raise ValueError(f"every rank must make the same optimizer, but got {kinds[0]} and {other}")
        self._check_room(arguments[1], functools.partial(check_host_memory_together, group=mesh.get_group()))
        dist.broadcast(self.seed, group=mesh.get_group(), group_src=0)  # a checkpoint holds one

    def expect(self, reach: Reach) -> None:
        """Note the reach of the gradient that comes next."""
        self._reach = reach

    def _take_reach(self) -> Reach:
        reach, self._reach = self._reach, NOWHERE
        return reach

    def is_hooked(self, tables: Sequence[Tensor]) -> bool:
        """Shards never get their lookups' gradient through autograd."""
        return False

    def sum_over_shards(self, own: Tensor) -> Tensor:
        dist.all_reduce(own, group=self._mesh.get_group())
        return own

    def _gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        gradients = super()._gradients(parameters)
        kept, placeholder = self._kept_in(gradients), self._stand_in.grad
        if kept is not None and placeholder is not None and not isinstance(placeholder, KeptGradient):
            raise RuntimeError(
                "the grad that stands for sharded tables in an enclosing model was replaced. Scale it in place, as "
                "with grad.mul_(), or go through the tables' own parameters()"
            )
        if kept is None or (isinstance(placeholder, KeptGradient) and placeholder.kept is kept):
            return gradients
        for shard in parameters:  # the enclosing model's zero_grad has dropped it
            if isinstance(shard.grad, KeptGradient):
                shard.grad = None
        return super()._gradients(parameters)

    def _install_stand_ins(self, kept: Kept) -> None:
        # With a dtype of its own, clipping and GradScaler take it apart from FSDP's DTensors.
        self._stand_in.grad = None
        self._stand_in.grad_dtype = None
        self._stand_in.grad = KeptGradient.of(kept, None, self._stand_in, torch.float64)

    def _expect_dense(self, number: int, gradient: Tensor) -> Tensor:
        """The tables follow the mean of the ranks' losses, and only one rank's loss uses a shard directly."""
        super()._expect_dense(number, gradient)
        self.kept()  # or this would be added to a gradient that was dropped
        return gradient / self._mesh.size()
