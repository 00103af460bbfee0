"""Plain tables under `fully_shard`. It reduces their dense gradients, and the rule runs on each rank's rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pullback.ops.embedding.rules import Rule
from pullback.ops.embedding.tables import TableSet
from pullback.optim._groups import Groups
from pullback.optim._updater import Updater
from pullback.runtime._torch_compat import after_backward, local_part
from pullback.runtime.state_dict_checks import check_saved_tensor, misfit


class FullyShardedUpdater(Updater):
    """It keeps the DTensors, for the module holds whole tables in their place during a forward and a backward."""

    is_fully_sharded = True

    def __init__(self, rule: Rule, table_set: TableSet, groups: Groups, in_backward: bool, *rest: Any) -> None:
        from torch.distributed.tensor import Replicate, distribute_tensor

        self._names, tables = table_set.schema.names, table_set.tables()
        self._tables: list[Any] = list(tables)
        if in_backward:
            raise ValueError("in_backward must not be True under fully_shard, which reduces gradients afterwards")
        for name, table in zip(self._names, tables, strict=True):
            placements = getattr(table, "placements", None)
            if placements is None or not all(own.is_shard(0) or own.is_replicate() for own in placements):
                raise ValueError(f"all tables or none must be DTensors cut by rows, but {name!r} has {placements}")
        rows = tuple(len(local_part(table)) for table in tables)
        self._own_rows = TableSet(
            table_set.schema._replace(rows=rows), lambda: [local_part(own).detach() for own in tables]
        )
        super().__init__(rule, self._own_rows, groups, in_backward, rest[0], replicated=False)
        mesh = self._tables[0].device_mesh
        self.seed = distribute_tensor(self.seed, mesh, [Replicate()] * mesh.ndim).to_local()  # rank 0's

    @property
    def table_set(self) -> TableSet:
        return self._own_rows

    def parameters(self) -> list[Tensor]:
        return self._tables

    def _tables_of(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._own_rows.tables()

    def is_hooked(self, tables: Sequence[Tensor]) -> bool:
        """The gradient is a real tensor anyway."""
        return False

    def _hook(self, parameter: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        """Autograd never sees these parameters. FSDP calls this kind of hook itself."""
        return parameter.register_post_accumulate_grad_hook(hook)

    def _expect_dense(self, number: int, gradient: Tensor) -> None:
        after_backward(functools.partial(self._keep_dense, number))

    def _as_saved(self, name: str, own: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        table = self._tables[self._names.index(name)]
        shape = table.shape[: own.ndim]
        return DTensor.from_local(own, table.device_mesh, table.placements, shape=shape, stride=(*shape[1:], 1))

    def _own_part(self, key: str, name: str, saved: Any, shape: Sequence[int]) -> Tensor:
        """A whole tensor serves too."""
        from torch.distributed.tensor import DTensor, distribute_tensor

        table = self._tables[self._names.index(name)]
        check_saved_tensor(key, saved, table.shape[: len(shape)])
        if not isinstance(saved, DTensor):
            saved = distribute_tensor(saved, table.device_mesh, table.placements, src_data_rank=None)
        if (saved.device_mesh, saved.placements) != (table.device_mesh, table.placements):
            raise misfit(f"{key} is sharded in another way than its table. A checkpoint loads under any sharding")
        own: Tensor = saved.to_local()
        return own
