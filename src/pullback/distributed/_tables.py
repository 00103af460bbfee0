"""`ShardedEmbeddingTables`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from pullback.distributed._collectives import check_host_memory_together, gathered
from pullback.distributed._exchange import RoutedBatch, Slots
from pullback.distributed._plan import Place, Plan
from pullback.distributed._routes import Routes
from pullback.distributed._saved import OneRanksRows, as_dtensor, is_placed
from pullback.distributed._updater import ShardUpdater
from pullback.nn._embedding import EmbeddingTables, Table, TableWeight
from pullback.nn._table_module import checked_cache_bytes
from pullback.ops.embedding.call import BadIds, Batch
from pullback.ops.embedding.checks import BatchSizes, checked_batch
from pullback.ops.embedding.host_tensor import as_ordinary
from pullback.optim._kept import Reach
from pullback.optim._replicas import refuse_uneven_inputs
from pullback.runtime._torch_compat import active_ddp
from pullback.runtime.state_dict_checks import check_saved_tensor, misfit
from pullback.runtime.uploads import is_capturing

MEMORY_SHARE = 0.8  # of a GPU, for a plan that is not given


class _Shard(TableWeight):
    def __init__(self, rows: range, table: Table, dtype: torch.dtype, device: torch.types.Device) -> None:
        self.rows, own_padding = rows, table.padding_row - rows.start if table.padding_row in rows else None
        super().__init__(len(rows), dataclasses.replace(table, padding_idx=own_padding), dtype, device)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Ranks that were seeded alike stay so, though their shards differ in size and must differ in values."""
        seed = int(torch.randint(2**31, (), device="cpu")) + self.rows.start
        if not self.weight.is_meta:
            super().reset_parameters(generator or torch.Generator(self.weight.device).manual_seed(seed))


class ShardedEmbeddingTables(EmbeddingTables):
    """`EmbeddingTables` whose rows lie on the ranks of a mesh. Each rank looks up its own samples.

    Making it, making its optimizer, a lookup and its backward are collective. The tables get the mean of the ranks'
    gradients, as DDP's parameters do. An enclosing module does not list them, so DDP and FSDP leave them alone.
    It lists one scalar in their place, through which it clips and drops their gradient.

    Args:
        mesh: Of one dimension. The shards lie on its device, unless `device` is `"meta"`.
        plan: A `Plan`, or places for some of the tables. By default one is made, within 80% of a GPU's memory.
        cache_bytes: For each rank. By default, the plan's.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        mesh: DeviceMesh,
        features: Sequence[str] | None = None,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.types.Device = None,
        bad_ids: Literal["error", "skip"] = "error",
        plan: Mapping[str, Place] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        if cache_bytes is None:
            cache_bytes = plan.cache_bytes if isinstance(plan, Plan) else 0
        super().__init__(tables, features, dtype, output_dtype, "meta", bad_ids, cache_bytes)
        self._mesh, device = mesh, _checked_device(mesh, device)
        self._plan = plan = _agreed_plan(
            tables, mesh, features, dtype, cache_bytes, plan, (self._schema, dtype, output_dtype)
        )
        tables = {
            name: dataclasses.replace(table, location="host") if plan.location(name) == "host" else table
            for name, table in tables.items()
        }
        on_host = {name: table.row_bytes(dtype) for name, table in tables.items() if table.location == "host"}
        checked_cache_bytes(cache_bytes, on_host.values())
        if on_host and device.type != "meta":
            own_bytes = sum(len(plan.rows_on(name, mesh.get_local_rank())) * size for name, size in on_host.items())
            check_host_memory_together(own_bytes, "the host tables", mesh.get_group())
        whole, rank, ranks = self._schema, mesh.get_local_rank(), range(mesh.size())
        holders = [[own for own in ranks if plan.rows_on(name, own)] for name in whole.names]
        routes = Routes(
            whole, [len(plan.rows_on(name, own[0])) for name, own in zip(whole.names, holders, strict=True)]
        )
        self._slots, self._skipped = Slots(routes, holders, rank, len(ranks)), np.zeros(len(tables), np.int64)
        self._slot_tables = np.array(whole.features)[self._slots.features]

        # Every rank has every table, with the rows that it holds. One that holds none looks up no samples of the first.
        self._modules.clear()
        self._shards = {name: _Shard(plan.rows_on(name, rank), table, dtype, device) for name, table in tables.items()}
        self._schema = whole._replace(
            rows=tuple(len(shard.rows) for shard in self._shards.values()),
            poolings=("sum",) * len(tables) if routes.scales_means else whole.poolings,
            features=tuple(self._slot_tables[self._slots.own].tolist()) or (0,),
            bad_ids=BadIds(reported=True),
            paddings=tuple(shard._padding_row for shard in self._shards.values()) if whole.paddings else (),
        )
        self._holds = OneRanksRows() if mesh.size() > 1 else None
        self._stand_in = nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self._make_table_set()

    @property
    def plan(self) -> Plan:
        return self._plan

    def route(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: BatchSizes = None,
    ) -> RoutedBatch:
        """Prepare a later lookup, without waiting for the GPU. Call the module with the result, and nothing else."""
        first, schema = self._table_set.tables()[0], self._slots.routes.schema
        self._check_setting(first.device)
        batch: Batch | Exception
        try:
            if batch_sizes is not None:
                raise ValueError("batch_sizes must be None for sharded tables")
            batch = checked_batch(schema, first.device, ids, offsets, weights, lengths, None)
        except (TypeError, ValueError) as error:  # the other ranks must hear of it
            batch = error
        sums = torch.promote_types(first.dtype, torch.float32)
        return RoutedBatch(self._slots, self._mesh.get_group(), batch, first.device, sums)

    @torch.compiler.disable(reason="the sizes of an all-to-all depend on the ids")
    def prefetch(
        self,
        ids: Tensor | RoutedBatch,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: BatchSizes = None,
    ) -> RoutedBatch:
        """Send a later lookup's ids, and start to fetch their rows of host tables. Call the module with the result."""
        routed = self._routed(ids, offsets, weights, lengths, batch_sizes)
        self._prefetch(*routed._arrived(), None, None)
        return routed

    def _routed(self, ids: Tensor | RoutedBatch, *given: Any) -> RoutedBatch:
        if not isinstance(ids, RoutedBatch):
            offsets, weights, lengths, batch_sizes = given
            return self.route(ids, offsets, weights, lengths=lengths, batch_sizes=batch_sizes)
        if ids._slots is not self._slots or any(own is not None for own in given):
            raise ValueError("a RoutedBatch must come alone, and from this module's route")
        self._check_setting(self._table_set.tables()[0].device)
        return ids

    @torch.compiler.disable(reason="the sizes of an all-to-all depend on the ids")
    def forward(
        self,
        ids: Tensor | RoutedBatch,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: BatchSizes = None,
    ) -> Tensor:
        """As `EmbeddingTables`, for this rank's samples. Ranks may differ in their number, which may be 0."""
        routed = self._routed(ids, offsets, weights, lengths, batch_sizes)
        dtype, routes = self._result_dtype(self._table_set.tables()), self._slots.routes
        adds = routes.schema.is_pooled and routes.slots > len(routes.schema.features)
        sent = torch.promote_types(dtype, torch.float32) if adds else dtype
        out = routed._look_up(functools.partial(self._look_up_own, routed, sent)).to(dtype)
        np.add.at(self._skipped, list(routes.schema.features), routed._bad_ids().sum(0))
        return out

    def _look_up_own(self, routed: RoutedBatch, dtype: torch.dtype, batch: Batch) -> Tensor:
        results, updater = self._look_up(self._table_set.tables(), batch, dtype), self._table_set.optimizer
        if results.requires_grad and isinstance(updater, ShardUpdater):
            is_trained = np.array([table.requires_grad for table in self._table_set.tables()])
            reached = routed._reached_slots() & is_trained[self._slot_tables]
            reach = Reach(bool(reached.any()), bool(reached[self._slots.own].any()))
            results.register_hook(lambda _: updater.expect(reach))
        return results

    def _check_setting(self, device: torch.device) -> None:
        if device.type != self._mesh.device_type:
            advice = ". Call to_empty first" * (device.type == "meta")
            raise ValueError(f"the tables must be on the mesh's {self._mesh.device_type}, but are on {device}{advice}")
        if is_capturing(device):
            raise RuntimeError("a sharded lookup reads its sizes on the host, so a CUDA graph cannot capture it")
        if self._mesh.size() > 1:
            refuse_uneven_inputs()
        ddp = active_ddp()
        if ddp is not None and ddp.process_group.size() != self._mesh.size():
            raise ValueError(
                f"mesh must span DistributedDataParallel's {ddp.process_group.size()} ranks, but has "
                f"{self._mesh.size()}. Copies of the tables would drift apart"
            )

    def skipped_ids(self) -> dict[str, int]:
        """How many bad ids each table has left out under `bad_ids="skip"`, on all ranks together."""
        return dict(zip(self._schema.names, self._skipped.tolist(), strict=True))

    # The shards are no children of this module. These make it behave as if they were.

    @property
    def _holders(self) -> Mapping[str, Any]:
        return self.__dict__.get("_shards", self._modules)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        shards = self.__dict__.get("_shards", {})
        return shards[name] if name in shards else super().__getattr__(name)

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """DDP and FSDP ask with `recurse=False`, and so do not see the stand-in. An enclosing module does not ask."""
        for name, shard in self._shards.items() if recurse else ():
            yield from shard.named_parameters(f"{prefix}.{name}" if prefix else name)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """For DDP around this module itself."""
        return [name for name, _ in self.named_parameters()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for shard in self._shards.values():
            shard._apply(fn)
        gradient, self._stand_in.grad = self._stand_in.grad, None  # it has no values to convert
        super()._apply(fn, recurse)
        if gradient is not None and gradient.device == self._stand_in.device:
            self._stand_in.grad = gradient
        return self

    def reset_parameters(self) -> None:
        nn.init.zeros_(self._stand_in)
        for shard in self._shards.values():
            shard.reset_parameters()

    def extra_repr(self) -> str:
        return repr(self._plan)

    @property
    def _is_shard(self) -> bool:
        return True

    def _proxies(self, tables: list[Tensor]) -> list[Tensor]:
        return [self._stand_in]

    @property
    def _new_updater(self) -> Callable[..., ShardUpdater]:
        return functools.partial(ShardUpdater, self._mesh, self._stand_in)

    @property
    def _why_not_explained(self) -> str:
        return "a lookup of sharded tables is collective. An EmbeddingTables of the same tables gets the same kernels"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_stand_in" not in state["_parameters"]:  # older pickles have none
            like = next(iter(state["_shards"].values())).weight
            state["_parameters"]["_stand_in"] = nn.Parameter(like.new_zeros((), dtype=torch.float32))
        super().__setstate__(state)

    def _as_saved(self, name: str, own: Tensor) -> Tensor:
        whole = self._slots.routes.schema
        return as_dtensor(as_ordinary(own), whole.rows[whole.names.index(name)], self._plan[name], self._mesh)

    def _own_part(self, key: str, name: str, saved: object, shape: Sequence[int]) -> Tensor:
        """A whole tensor serves too."""
        rows, whole, place = self._shards[name].rows, self._slots.routes.schema, self._plan[name]
        check_saved_tensor(key, saved, (whole.rows[whole.names.index(name)], *shape[1:]))
        assert isinstance(saved, Tensor)
        if not isinstance(saved, DTensor):
            return saved[rows.start : rows.stop]
        if not is_placed(saved, place, self._mesh):
            raise misfit(f"{key} is sharded in another way than {place!r}. A checkpoint loads under any plan")
        return saved.to_local().reshape(shape)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, shard in self._shards.items():
            destination[f"{prefix}{name}.weight"] = self._as_saved(name, shard.weight)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._check_saved(state_dict, prefix)
        for name, shard in self._shards.items():
            key = f"{prefix}{name}.weight"
            own = {key: self._own_part(key, name, state_dict.pop(key), shard.weight.shape)} if key in state_dict else {}
            shard._load_from_state_dict(own, f"{prefix}{name}.", *rest)
        state_dict[f"{prefix}_stand_in"] = self._stand_in  # no state dict holds it
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _checked_device(mesh: DeviceMesh, device: torch.types.Device) -> torch.device:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, but got {type(mesh).__name__}")
    if mesh.ndim != 1 or mesh.get_coordinate() is None:
        raise ValueError(f"mesh must have one dimension, with this rank in it, but got {mesh}")
    if device is None:
        device = "meta" if torch.get_default_device().type == "meta" else mesh.device_type
    if torch.device(device).type not in ("meta", mesh.device_type):
        raise ValueError(f'device must be the mesh\'s {mesh.device_type}, or "meta", but got {device}')
    return torch.device(device)


def _agreed_plan(
    tables: Mapping[str, Table],
    mesh: DeviceMesh,
    features: Sequence[str] | None,
    dtype: torch.dtype,
    cache_bytes: int,
    given: Mapping[str, Place] | None,
    settings: object,
) -> Plan:
    memory = MEMORY_SHARE * torch.cuda.get_device_properties().total_memory if mesh.device_type == "cuda" else None
    locations = [*map(given.location, given)] if isinstance(given, Plan) else None
    own = (settings, list(tables.values()), dict(given) if isinstance(given, Mapping) else None, locations), memory
    everyone = gathered(own, mesh.get_group())
    for rank, (theirs, _) in enumerate(everyone):
        if theirs != everyone[0][0]:
            raise ValueError(
                f"every rank must pass the same tables, features, dtypes and plan, but 0 and {rank} differ"
            )
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"plan must be a Plan, or a dict of places by table name, but got {given!r}")
    if not isinstance(given, Plan):
        least = None if memory is None else min(theirs for _, theirs in everyone)
        return Plan(
            tables, mesh.size(), features=features, dtype=dtype, places=given, memory=least, cache_bytes=cache_bytes
        )
    if given.world_size != mesh.size():
        raise ValueError(f"plan must be for the mesh's {mesh.size()} ranks, but is for {given.world_size}")
    if {name: cost.rows for name, cost in given._costs.items()} != {name: own.rows for name, own in tables.items()}:
        raise ValueError("plan must be for these tables, but its names or numbers of rows differ")
    return given
