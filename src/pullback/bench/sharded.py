"""What sharding costs before any byte travels: sharded tables on one rank, beside the plain module."""

import atexit
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import pullback
from pullback.bench.case import OURS, Case
from pullback.bench.embedding import Embedding


@dataclass(frozen=True)
class Sharded:
    """A step routes the next batch and looks up the last, unless it `routes_its_own`."""

    name: str
    workload: Embedding
    sorts: bool = False  # as tables that are split by rows do. One rank splits none, but skipping bad ids sorts too.
    routes_its_own: bool = False
    runs_alone = True  # it holds the tables twice

    @property
    def profiled(self) -> bool:
        """A lookup waits for its batch's routing."""
        return self.routes_its_own

    def prepare(self, device: torch.device) -> Case:
        if not dist.is_initialized():
            backend, store = "nccl" if device.type == "cuda" else "gloo", dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
            atexit.register(dist.destroy_process_group)
        x, made = self.workload.inputs(device), []

        def sharded(specs: Any, **options: Any) -> Any:
            mesh, bad_ids = init_device_mesh(device.type, (1,)), "skip" if self.sorts else "error"
            made.append(pullback.distributed.ShardedEmbeddingTables(specs, mesh, bad_ids=bad_ids, **options))
            return made[0]

        model = self.workload.ours(x, sharded)
        ahead = [made[0].route(*x[:3])]

        def forward() -> Tensor:
            ahead.append(made[0].route(*x[:3]))
            out: Tensor = made[0](ahead.pop(0))
            return out

        ours = model if self.routes_its_own else model._replace(forward=forward)
        contenders = [
            self.workload.contender(OURS, ours, x),
            self.workload.contender("not sharded", self.workload.ours(x), x),
        ]
        return Case(contenders)
