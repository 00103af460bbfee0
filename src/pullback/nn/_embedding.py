"""`EmbeddingTables`: the module that owns the tables."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from pullback.ops.embedding.api import Destination, first_trained, look_up, look_up_plainly
from pullback.ops.embedding.call import MAX_ROWS, MAX_WIDTH, BadIds, Batch, Schema
from pullback.ops.embedding.checks import BatchSizes, checked_batch, output_shape
from pullback.ops.embedding.onnx import look_up_for_onnx
from pullback.ops.embedding.ops import is_plain
from pullback.ops.embedding.tables import TableSet, promoted
from pullback.runtime._torch_compat import constant_when_compiled, is_exporting_onnx, is_fully_sharded
from pullback.runtime.checks import as_flag, as_integer, check_float_dtype
from pullback.runtime.onnx import without_tracer_warnings
from pullback.runtime.state_dict_checks import check_format_version, check_keys, check_saved_tensor

FORMAT_VERSION = 1

_parameters_of, _weight_in = operator.attrgetter("_parameters"), operator.itemgetter("weight")


@dataclasses.dataclass(frozen=True)
class Table:
    """`rows` vectors of `dim` numbers. A `dtype` of None is the module's."""

    rows: int
    dim: int
    pooling: Literal["sum", "mean", "none"] | None = "sum"
    frozen: bool = False
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not 1 <= as_integer("rows", self.rows) <= MAX_ROWS:
            raise ValueError(f"rows must be 1 to {MAX_ROWS}, but got {self.rows}")
        if not 1 <= as_integer("dim", self.dim) <= MAX_WIDTH:
            raise ValueError(f"dim must be 1 to {MAX_WIDTH}, but got {self.dim}")
        if self.pooling not in ("sum", "mean", "none", None):
            raise ValueError(f'pooling must be "sum", "mean" or "none", but got {self.pooling!r}')
        as_flag("frozen", self.frozen)
        if self.dtype is not None:
            check_float_dtype("dtype", self.dtype)


class TableWeight(nn.Module):
    """Holds one table's `weight`, so that it has the name that a `ModuleDict` of `EmbeddingBag` would give it."""

    def __init__(self, rows: int, table: Table, dtype: torch.dtype, device: torch.types.Device) -> None:
        super().__init__()
        values = torch.empty((rows, table.dim), dtype=table.dtype or dtype, device=device)
        self.weight = nn.Parameter(values, requires_grad=not table.frozen)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {self.weight.shape[1]}, {self.weight.dtype}"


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


class EmbeddingTables(nn.Module):
    """Many embedding tables, looked up in one launch. An optimizer from `pullback.optim` trains them.

    Args:
        tables: The tables by name. `self[name].weight` is a table's parameter, which starts from N(0, 1).
        features: The name of each feature's table. By default each table has one feature.
        dtype: Of the tables that name none.
        output_dtype: By default the tables' dtype, or float32 if they differ.
        bad_ids: An id outside its table is always left out. `"error"` also raises, and `"skip"` counts it.
    """

    format_version = FORMAT_VERSION  # torch.distributed.checkpoint looks each key of a state dict up as an attribute
    _BAD_IDS: Mapping[str, BadIds] = {"error": BadIds(reported=True), "skip": BadIds(reported=False)}

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Sequence[str] | None = None,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.types.Device = None,
        bad_ids: Literal["error", "skip"] = "error",
    ) -> None:
        super().__init__()
        if not isinstance(bad_ids, str) or bad_ids not in self._BAD_IDS:
            raise ValueError(f'bad_ids must be "error" or "skip", but got {bad_ids!r}')
        check_float_dtype("dtype", dtype)
        if output_dtype is not None:
            check_float_dtype("output_dtype", output_dtype)
        self.output_dtype = output_dtype
        self._schema = checked_schema(tables, features, self._BAD_IDS[bad_ids])
        self._make_table_set()
        for name in tables:
            if hasattr(self, name):
                raise ValueError(f"a table cannot be named {name!r}, for the module has an attribute of that name")
        for name, table in tables.items():
            self.add_module(name, TableWeight(table.rows, table, dtype, device))

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: BatchSizes = None,
    ) -> Tensor:
        """Look up `B` samples of each of the `F` features.

        Args:
            ids: Flat, feature by feature, int32 or int64. Those after the last offset are ignored.
            offsets: `F * B + 1` entries. Sample `b` of feature `f` is `ids[offsets[f*B + b] : offsets[f*B + b + 1]]`.
            weights: A factor for each id. It is differentiable.
            lengths: The `F * B` lengths of the bags, in place of `offsets`.
            batch_sizes: A batch size for each feature, or a list of them for each (one a rank).

        Returns:
            `[B, the sum of the features' dims]`, or `[len(ids), dim]` without pooling. With pooling and `batch_sizes`
            it is flat, in the order rank, feature, sample.
        """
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

    def _result_dtype(self, tables: list[Tensor]) -> torch.dtype:
        return self.output_dtype or promoted([table.dtype for table in tables])

    def _look_up(self, tables: list[Tensor], batch: Batch, dtype: torch.dtype) -> Tensor:
        shape, destination = output_shape(self._schema, batch), self._destination(tables)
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
        if optimizer is None:
            return "dense" if ranks or in_fsdp else "sparse"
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

    def __getitem__(self, name: str) -> TableWeight:
        table = self._holders.get(name)
        if not isinstance(table, TableWeight):
            raise KeyError(f"there is no table {name!r}; the tables are {list(self._schema.names)}")
        return table

    def check_lookups(self) -> None:
        """Wait for the lookups so far, and raise if one had a bad id or bad offsets that no call has raised yet."""
        self._table_set.bounds_errors.raise_reported(wait=True)

    def skipped_ids(self) -> dict[str, int]:
        """How many bad ids each table has left out under `bad_ids="skip"`. It waits for the GPU."""
        return dict(zip(self._schema.names, self._table_set.bounds_errors.counts(), strict=True))

    # Sharded tables differ in these.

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

    def _as_saved(self, name: str, own: Tensor) -> Tensor:
        """A table's weight or state, as a state dict holds it."""
        return own

    def _own_part(self, key: str, name: str, saved: Any, shape: Sequence[int]) -> Tensor:
        """The inverse of `_as_saved`, checked."""
        check_saved_tensor(key, saved, shape)
        return cast(Tensor, saved)

    def _make_table_set(self) -> None:
        is_shard = self._holders is not self._modules
        self._table_set = TableSet(self._schema, _Weights(self._holders, self._schema.names), is_shard)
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

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._table_set.before_saving()
        destination[f"{prefix}format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # torch calls this before it loads any table, and would itself go on loading after a misfit.
        self._check_saved(state_dict, prefix)
        state_dict.pop(f"{prefix}format_version", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_saved(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        # Without a version, these are plain weights, such as those of a ModuleDict of EmbeddingBag.
        check_format_version(state_dict.get(f"{prefix}format_version", FORMAT_VERSION), FORMAT_VERSION)
        for name, table in zip(self._schema.names, self._table_set.tables(), strict=True):
            if (key := f"{prefix}{name}.weight") in state_dict:
                self._own_part(key, name, state_dict[key], table.shape)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict and isinstance(state_dict, Mapping):
            self._check_saved(state_dict, "")
            check_keys("it", {"format_version": FORMAT_VERSION, **state_dict}, list(self.state_dict()))
        return super().load_state_dict(state_dict, strict, assign)


def checked_schema(tables: Mapping[str, Table], features: Sequence[str] | None, bad_ids: BadIds) -> Schema:
    if not isinstance(tables, Mapping):
        raise TypeError(f"tables must be a dict from names to Table, but got {type(tables).__name__}")
    if not tables:
        raise ValueError("tables must hold at least one Table, but is empty")
    for name, table in tables.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a table's name must be a string that is not empty and has no dot, but got {name!r}")
        if not isinstance(table, Table):
            raise TypeError(f"tables[{name!r}] must be a Table, but got {type(table).__name__}")
    numbers = {name: number for number, name in enumerate(tables)}
    features = list(tables) if features is None else features
    if not isinstance(features, (list, tuple)) or not features:
        raise TypeError(f"features must be a list that names a table for each feature, but got {features!r}")
    for name in features:
        if not isinstance(name, str) or name not in numbers:
            raise ValueError(f"features must name tables among {list(tables)}, but got {name!r}")

    rows, widths = (tuple(int(getattr(table, size)) for table in tables.values()) for size in ("rows", "dim"))
    poolings = tuple(table.pooling or "none" for table in tables.values())
    if "none" in poolings and (len(set(poolings)) > 1 or len(set(widths)) > 1):
        raise ValueError(
            'with pooling="none" the output is [len(ids), dim], so every table must have that pooling and one dim, '
            f"but got poolings {list(poolings)} and dims {list(widths)}"
        )
    return Schema(tuple(tables), rows, widths, poolings, tuple(numbers[name] for name in features), bad_ids)
