"""An optimizer's state for one rank's shards, kept in step with the other ranks'."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pullback.distributed._collectives import gathered
from pullback.ops.embedding.bank import Bank
from pullback.ops.embedding.call import Pullback
from pullback.ops.embedding.updater import Updater


class ShardUpdater(Updater):
    def __init__(self, mesh: DeviceMesh, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._mesh = mesh
        self._reaches_any = self._reaches_own = False
        kinds = gathered((self.rule.name, dict(self.settings), f"in_backward={self.in_backward}"), mesh.get_group())
        if other := next((own for own in kinds if own != kinds[0]), None):
            raise ValueError(f"every rank must make the same optimizer, but got {kinds[0]} and {other}")
        dist.broadcast(self.seed, group=mesh.get_group(), group_src=0)  # a checkpoint holds one

    def expect(self, reaches_any: bool, reaches_own: bool) -> None:
        """Whether the gradient that comes next is for any rank's rows, and for this one's."""
        self._reaches_any |= reaches_any
        self._reaches_own |= reaches_own

    def receive(self, bank: Bank, pullback: Pullback) -> None:
        super().receive(bank, pullback)
        if self.probe.grad is not None and not self.in_backward:
            # GradScaler must skip a step on all ranks or on none.
            mark = self.probe.grad * 0
            dist.all_reduce(mark, group=self._mesh.get_group())
            self.probe.grad += mark

    def discard_kept(self) -> None:
        super().discard_kept()
        self._reaches_any = self._reaches_own = False

    def _apply(
        self, bank: Bank, pullbacks: Sequence[Pullback], factor: Tensor | None = None, veto: Tensor | None = None
    ) -> None:
        super()._apply(bank, pullbacks, factor, veto)
        if self._reaches_any and not self._reaches_own:  # all rows share one step count
            self.clock[:1] += 1 if veto is None else veto.reshape(1) == 0
        self._reaches_any = self._reaches_own = False
