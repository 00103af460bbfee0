"""All-to-all with its gradient, and the permutation of its splits before and after it."""

import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pullback.runtime.host_memory import check_host_memory, free_host_memory


class Splits(NamedTuple):
    """How many rows go to each rank, and come from each."""

    sent: list[int]
    received: list[int]
    group: dist.ProcessGroup

    @property
    def reverse(self) -> "Splits":
        return Splits(self.received, self.sent, self.group)

    @property
    def is_local(self) -> bool:
        return len(self.sent) == 1


class Transfer:
    """An all-to-all that is under way."""

    def __init__(self, tensor: Tensor, splits: Splits) -> None:
        self._result, self._work = tensor, None
        if not splits.is_local:
            self._result = tensor.new_empty((sum(splits.received), *tensor.shape[1:]))
            sizes = splits.received, splits.sent
            self._work = dist.all_to_all_single(self._result, tensor.contiguous(), *sizes, splits.group, async_op=True)

    def result(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self._result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, splits: Splits, gradient_factor: float) -> Tensor:
        ctx.splits, ctx.factor = splits, gradient_factor
        return Transfer(tensor, splits).result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Transfer(gradient * ctx.factor, ctx.splits.reverse).result(), None, None


def all_to_all(tensor: Tensor, splits: Splits, gradient_factor: float) -> Tensor:
    return tensor if splits.is_local else _AllToAll.apply(tensor, splits, gradient_factor)


def gathered(value: object, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's. With no process group there is one rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def check_host_memory_together(nbytes: int, purpose: str, group: dist.ProcessGroup) -> None:
    """The ranks of one machine share its memory. If any machine has too little, all ranks raise."""
    ranks = gathered((socket.gethostname(), nbytes, free_host_memory()), group)
    for host in dict.fromkeys(own[0] for own in ranks):
        _, wanted, free = zip(*(own for own in ranks if own[0] == host), strict=True)
        check_host_memory(sum(wanted), f"on {host}, {purpose}", min(free))


def reordered(tensor: Tensor, sizes: Sequence[int], order: Sequence[int]) -> Tensor:
    """Cut the rows into splits of `sizes`, and join them in `order`."""
    if list(order) == sorted(order):
        return tensor
    parts = tensor.split(list(sizes))
    return torch.cat([parts[place] for place in order])


def unordered(tensor: Tensor, sizes: Sequence[int], order: Sequence[int]) -> Tensor:
    """Undo `reordered`."""
    return reordered(tensor, [sizes[place] for place in order], sorted(range(len(order)), key=order.__getitem__))
