"""Tables in host memory, beside the same tables on the GPU, FBGEMM's managed ones, and a plain copy of the rows."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pullback.bench.case import OURS, Case, Contender
from pullback.bench.embedding import Embedding, Inputs, Model
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.cache import slot_bytes

SMALL_CACHE = 0.05  # of the rows


@dataclasses.dataclass(frozen=True)
class HostTables:
    name: str
    workload: Embedding
    cache: Literal["none", "small", "all touched"]
    prefetches: bool = False
    with_fbgemm: bool = True  # which takes as much host memory again
    batches: int = 64  # taken in turn. Together they must have more rows than a small cache holds.
    runs_alone = True

    def prepare(self, device: torch.device) -> Case:
        workload = self.workload
        first = workload.inputs(device)
        batches = [first, *(workload.inputs(device, seed)._replace(dout=first.dout) for seed in range(1, self.batches))]
        row_bytes = [[width * workload.dtype.itemsize, 4] for width in workload.widths]
        slots = {
            "none": 0,
            "small": int(SMALL_CACHE * sum(workload.rows)),
            "all touched": sum(workload.distinct_rows(batches)),
        }[self.cache]

        def on_host(specs: dict[str, Table], **options: Any) -> EmbeddingTables:
            specs = {name: dataclasses.replace(table, location="host") for name, table in specs.items()}
            return EmbeddingTables(specs, cache_bytes=slots * slot_bytes(row_bytes), **options)

        moved = sum(count * sum(own) for count, own in zip(workload.distinct_rows([first]), row_bytes, strict=True))
        contenders = [
            self._in_turn(OURS, workload.ours(first, on_host), batches, self.prefetches),
            self._in_turn("on the GPU", workload.ours(first), batches, is_peer=False),
            _copying(moved, device),
        ]
        if self.with_fbgemm and device.type == "cuda":
            location = "MANAGED_CACHING" if slots else "MANAGED"
            if (fbgemm := workload.fbgemm(first, location, cache_sets=-(-slots // 32))) is not None:
                contenders.append(self._in_turn(f"FBGEMM, {location}", fbgemm, batches))
        return Case(contenders, shows_memory=False)

    def _in_turn(
        self, name: str, model: Model, batches: Sequence[Inputs], prefetches: bool = False, is_peer: bool = True
    ) -> Contender:
        module: Any = model.module
        pairs = itertools.pairwise(itertools.cycle(batches))

        def forward() -> Tensor:
            current, following = next(pairs)
            out: Tensor = module(*current[:3])
            if prefetches:
                module.prefetch(*following[:2])
            return out

        def finish_and_flush() -> None:
            model.finish_step()
            module.flush()

        timed = self.workload.contender(name, model._replace(forward=forward), batches[0], is_peer)
        checked = self.workload.contender(name, model._replace(finish_step=finish_and_flush), batches[0])

        def take_all() -> None:
            for _ in batches:
                timed.step()

        def check() -> None:
            """After evictions. It leaves the cache warm."""
            take_all()
            module.flush()
            checked.check()
            take_all()

        return dataclasses.replace(timed, forward=None, check=check)


def _copying(nbytes: int, device: torch.device) -> Contender:
    """As many bytes as a batch's distinct rows and states, to the GPU and then back."""
    on_host = torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    on_device = torch.empty_like(on_host, device=device)

    def step() -> list[Tensor]:
        on_host.copy_(on_device.copy_(on_host, non_blocking=True), non_blocking=True)
        return []

    return Contender(f"a copy of {nbytes / 1e6:.1f} MB each way", None, step, lambda: None, is_peer=False)
