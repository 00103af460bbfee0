"""`TableModule`: what every module of embedding tables does, whatever its arguments and state dict look like."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pullback.ops.embedding.api import Destination, first_trained, look_up, look_up_plainly, prefetch
from pullback.ops.embedding.cache import CacheStats, slots_within
from pullback.ops.embedding.call import Batch, Schema
from pullback.ops.embedding.checks import BatchSizes, checked_batch, output_shape
from pullback.ops.embedding.host_tensor import HostTensor, as_saved
from pullback.ops.embedding.onnx import look_up_for_onnx
from pullback.ops.embedding.ops import is_plain
from pullback.ops.embedding.tables import TableSet, promoted
from pullback.runtime._torch_compat import (
    constant_when_compiled,
    is_exporting,
    is_exporting_onnx,
    is_fully_sharded,
    uncompiled,
)
from pullback.runtime.checks import as_integer
from pullback.runtime.dtensors import Division, is_dtensor
from pullback.runtime.onnx import without_tracer_warnings
from pullback.runtime.ops import needs_gradient
from pullback.runtime.state_dict_checks import check_saved_tensor

_parameters_of, _weight_in = operator.attrgetter("_parameters"), operator.itemgetter("weight")


class _Weights:
    """Reads the tables afresh at each call, for `to` and `load_state_dict` may replace them. It holds no cycle."""

    def __init__(self, modules: Mapping[str, Any], names: Sequence[str]) -> None:
        self._modules, self._names = modules, names

    def __call__(self) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            try:  # an attribute takes a microsecond a table
                return [*map(_weight_in, map(_parameters_of, map(self._modules.__getitem__, self._names)))]
            except KeyError:  # under a parametrization
                pass
        return [self._modules[name].weight for name in self._names]


@uncompiled
def _gathered(tables: list[Tensor]) -> list[Tensor]:
    """For a lookup outside the forward in which `fully_shard` gathers the tables."""
    return [_whole(table) if is_dtensor(table) else table for table in tables]


def _whole(table: Any) -> Tensor:
    """Its shards get the mean of the ranks' gradients."""
    mesh = table.device_mesh
    whole = Division(mesh, (0,) * mesh.ndim).local("a table", table, lambda axis: None)

    def share(gradient: Tensor) -> Tensor:
        if gradient.is_cuda:  # FSDP may still be adding to the same `grad`, on a stream of its own
            torch.cuda.synchronize(gradient.device)
        return gradient / int(mesh.size())

    if needs_gradient(whole):
        whole.register_hook(share)
    return whole


def checked_cache_bytes(cache_bytes: int, host_row_bytes: Iterable[int]) -> int:
    if (cache_bytes := as_integer("cache_bytes", cache_bytes)) < 0:
        raise ValueError(f"cache_bytes must be at least 0, but got {cache_bytes}")
    if widest := max(host_row_bytes, default=0):
        slots_within(cache_bytes, [[widest]])
    return cache_bytes


class TableModule(nn.Module):
    """The optimizers of `pullback.optim` take any of these. A subclass sets `_schema`, and calls `_make_table_set`."""

    _schema: Schema
    _cache_bytes = 0
    _plain_gradient: Destination = "sparse"  # with no optimizer of pullback's
    output_dtype: torch.dtype | None = None

    def _forward(
        self,
        ids: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        lengths: Tensor | None,
        batch_sizes: BatchSizes,
    ) -> Tensor:
        if torch.compiler.is_compiling() and self._has_host_tables():
            if is_exporting():
                raise NotImplementedError('tables with location="host" export only with strict=False')
            return self._forward_uncompiled(ids, offsets, weights, lengths, batch_sizes)
        tables = self._table_set.tables()
        if is_usual := batch_sizes is None and is_plain(tables, ids, offsets, weights, lengths):
            trained = first_trained(tables) if torch.is_grad_enabled() else None
            destination = self._destination([] if trained is None else tables)  # it may raise
            if trained is None or destination == "optimizer":
                optimizer = self._table_set.optimizer
                anchor = None if trained is None else self._anchor
                proxy = None if optimizer is None or optimizer.in_backward else trained
                given = ids, offsets, weights, lengths
                return look_up_plainly(tables, self._handle, anchor, proxy, self.output_dtype, *given)
        if not is_usual and is_exporting_onnx():
            with without_tracer_warnings():
                batch = checked_batch(self._schema, tables[0].device, ids, offsets, weights, lengths, batch_sizes)
                return look_up_for_onnx(self._schema, tables, batch, self._result_dtype(tables))
        batch = checked_batch(self._schema, tables[0].device, ids, offsets, weights, lengths, batch_sizes)
        return self._look_up(tables, batch, self._result_dtype(tables))

    _forward_uncompiled = uncompiled(_forward)

    @constant_when_compiled
    def _has_host_tables(self) -> bool:
        return HostTensor in map(type, self._table_set.tables())

    @uncompiled
    def _prefetch(self, ids: Tensor, offsets: Tensor | None, lengths: Tensor | None, batch_sizes: BatchSizes) -> None:
        tables = self._table_set.tables()
        prefetch(
            self._table_set,
            tables,
            checked_batch(self._schema, tables[0].device, ids, offsets, None, lengths, batch_sizes),
        )

    def _result_dtype(self, tables: list[Tensor]) -> torch.dtype:
        return self.output_dtype or promoted([table.dtype for table in tables])

    def _look_up(self, tables: list[Tensor], batch: Batch, dtype: torch.dtype) -> Tensor:
        shape, destination = output_shape(self._schema, batch), self._destination(tables)
        if not is_plain(tables) and any(is_dtensor(table) for table in tables):
            tables, destination = _gathered(tables), "dense"
        proxies = self._proxies(tables) if destination == "optimizer" and self._takes_proxy() else []
        return look_up(tables, destination, self._handle, self._anchor, first_trained(proxies), batch, shape, dtype)

    @constant_when_compiled
    def _is_hooked(self) -> bool:
        return self._table_set.optimizer is not None and self._table_set.optimizer.is_hooked(self._table_set.tables())

    @constant_when_compiled
    def _takes_proxy(self) -> bool:
        """Not a parameter with a user's hook, which would be called with None."""
        optimizer = self._table_set.optimizer
        return optimizer is not None and not optimizer.in_backward and not optimizer.has_users_hook(self._proxies([]))

    def _destination(self, tables: list[Tensor]) -> Destination:
        """Where the tables' gradient goes. DDP, FSDP and a user's hooks on `tables` take only a dense one."""
        optimizer, ranks = self._table_set.optimizer, self._table_set.ddp_size
        in_fsdp = is_fully_sharded(self._holders[self._schema.names[0]])
        if in_fsdp and any(self._holders[name].location == "host" for name in self._schema.names):
            raise RuntimeError('fully_shard moves tables out of location="host". Use ShardedEmbeddingTables')
        if optimizer is None:
            return "dense" if ranks or in_fsdp else self._plain_gradient
        if in_fsdp and not optimizer.is_fully_sharded:
            raise RuntimeError("the tables' optimizer must be made after fully_shard, which replaces their parameters")
        if optimizer.in_backward and ranks > 1:
            raise RuntimeError(
                "with in_backward=True, as in the FBGEMM drop-in, the ranks' tables would drift apart under "
                "DistributedDataParallel. Use an optimizer that updates in step(), or ShardedEmbeddingTables"
            )
        if optimizer.in_backward:
            return "optimizer"
        is_hooked = self._is_hooked() if torch.compiler.is_compiling() else optimizer.is_hooked(tables)
        return "dense" if ranks or in_fsdp or is_hooked else "optimizer"

    def check_lookups(self) -> None:
        """Wait for the lookups so far, and raise if one had a bad id or bad offsets that no call has raised yet."""
        self._table_set.bounds_errors.raise_reported(wait=True)

    def flush(self) -> None:
        """Write the cached rows of host tables back. Whatever reads them through torch does so by itself."""
        self._table_set.cache.flush()

    def cache_stats(self) -> CacheStats:
        """For the tables in host memory. It waits for the GPU."""
        return self._table_set.cache.stats()

    # Sharded tables and single ones differ in these.

    @property
    def _new_updater(self) -> Callable[..., Any] | None:
        """What makes an optimizer's updater, if not the usual class."""
        return None

    @property
    def _why_not_explained(self) -> str | None:
        """For `pullback.explain`."""
        is_sharded = is_fully_sharded(self._holders[self._schema.names[0]])
        return (
            "tables under fully_shard must be all-gathered first. Explain them before sharding" if is_sharded else None
        )

    def _proxies(self, tables: list[Tensor]) -> list[Tensor]:
        """The parameters that may serve as `FusedLookup`'s proxy."""
        return tables

    @property
    def _holders(self) -> Mapping[str, Any]:
        return self._modules

    def _follow_attributes(self, for_optimizer: bool = False) -> None:
        """Bring `_schema` up to date, for a module whose users may change its attributes."""

    @property
    def _is_shard(self) -> bool:
        return False

    def _weights(self) -> Callable[[], list[Tensor]]:
        return _Weights(self._holders, self._schema.names)

    def _as_saved(self, name: str, own: Tensor) -> Tensor:
        """A table's weight or state, as a state dict holds it."""
        return as_saved(own)

    def _own_part(self, key: str, name: str, saved: Any, shape: Sequence[int]) -> Tensor:
        """The inverse of `_as_saved`, checked."""
        check_saved_tensor(key, saved, shape)
        return cast(Tensor, saved)

    def _make_table_set(self) -> None:
        self._table_set = TableSet(self._schema, self._weights(), self._is_shard, self._cache_bytes)
        with torch.inference_mode(False):
            self._handle = self._table_set.new_handle()
        self._anchor = self._table_set.anchor

    def __getstate__(self) -> dict[str, Any]:
        """A copy has tables of its own, and no optimizer."""
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_table_set", "_handle", "_anchor")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_table_set()
        self.__dict__.pop("_once_restored", lambda: None)()  # an optimizer that was copied with it may be waiting
