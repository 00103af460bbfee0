"""`EmbeddingTables`: the module that owns the tables."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pullback.nn._table_module import TableModule, checked_cache_bytes
from pullback.nn._weight_holder import Location, WeightHolder, check_location, empty_table
from pullback.ops.embedding.call import MAX_ROWS, MAX_WIDTH, NO_PADDING, BadIds, Schema
from pullback.ops.embedding.checks import BatchSizes
from pullback.runtime.checks import as_flag, as_integer, check_float_dtype
from pullback.runtime.host_memory import check_host_memory
from pullback.runtime.state_dict_checks import check_format_version, check_keys

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Table:
    """`rows` vectors of `dim` numbers.

    Args:
        dtype: None is the module's.
        padding_idx: A row that starts at 0 and gets no gradient. Pooling leaves it out, and a mean does not count it.
        location: `"host"` keeps the table and its optimizer's state in pinned host memory.
    """

    rows: int
    dim: int
    pooling: Literal["sum", "mean", "none"] | None = "sum"
    frozen: bool = False
    dtype: torch.dtype | None = None
    padding_idx: int | None = None
    location: Location = "device"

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
        if self.padding_idx is not None and not -self.rows <= as_integer("padding_idx", self.padding_idx) < self.rows:
            raise ValueError(f"padding_idx must be {-self.rows} to {self.rows - 1}, but got {self.padding_idx}")
        check_location(self.location)

    @property
    def padding_row(self) -> int:
        return NO_PADDING if self.padding_idx is None else int(self.padding_idx) % int(self.rows)

    def row_bytes(self, dtype: torch.dtype) -> int:
        return int(self.dim) * (self.dtype or dtype).itemsize


class TableWeight(WeightHolder):
    """Holds one table's `weight`, so that it has the name that a `ModuleDict` of `EmbeddingBag` would give it."""

    _padding_row = NO_PADDING

    def __init__(self, rows: int, table: Table, dtype: torch.dtype, device: torch.types.Device) -> None:
        super().__init__()
        self.location, self._padding_row = table.location, table.padding_row
        values = empty_table((rows, table.dim), table.dtype or dtype, device, table.location)
        self.weight = nn.Parameter(values, requires_grad=not table.frozen)
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, generator=generator)
            if self._padding_row != NO_PADDING:
                nn.init.zeros_(self.weight.detach()[self._padding_row])

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {self.weight.shape[1]}, {self.weight.dtype}" + ", in host memory" * (
            self.location == "host"
        )


class EmbeddingTables(TableModule):
    """Many embedding tables, looked up in one launch. An optimizer from `pullback.optim` trains them.

    Args:
        tables: The tables by name. `self[name].weight` is a table's parameter, which starts from N(0, 1).
        features: The name of each feature's table. By default each table has one feature.
        dtype: Of the tables that name none.
        output_dtype: By default the tables' dtype, or float32 if they differ.
        bad_ids: An id outside its table is always left out. `"error"` also raises, and `"skip"` counts it.
        cache_bytes: Of the GPU's memory, for the hot rows of host tables. With 0 there is room for one batch's.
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
        cache_bytes: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(bad_ids, str) or bad_ids not in self._BAD_IDS:
            raise ValueError(f'bad_ids must be "error" or "skip", but got {bad_ids!r}')
        check_float_dtype("dtype", dtype)
        if output_dtype is not None:
            check_float_dtype("output_dtype", output_dtype)
        self.output_dtype = output_dtype
        self._schema = checked_schema(tables, features, self._BAD_IDS[bad_ids])
        on_host = [table for table in tables.values() if table.location == "host"]
        self._cache_bytes = checked_cache_bytes(cache_bytes, (table.row_bytes(dtype) for table in on_host))
        if on_host and not torch.empty(0, device=device).is_meta:
            check_host_memory(sum(int(own.rows) * own.row_bytes(dtype) for own in on_host), "the host tables")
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
        return self._forward(ids, offsets, weights, lengths, batch_sizes)

    def prefetch(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: BatchSizes = None,
    ) -> Any:
        """Start to fetch a later lookup's rows of host tables, on another stream. It changes no result."""
        self._prefetch(ids, offsets, lengths, batch_sizes)

    def __getitem__(self, name: str) -> TableWeight:
        table = self._holders.get(name)
        if not isinstance(table, TableWeight):
            raise KeyError(f"there is no table {name!r}; the tables are {list(self._schema.names)}")
        return table

    def skipped_ids(self) -> dict[str, int]:
        """How many bad ids each table has left out under `bad_ids="skip"`. It waits for the GPU."""
        return dict(zip(self._schema.names, self._table_set.bounds_errors.counts(), strict=True))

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
    paddings = tuple(table.padding_row for table in tables.values())
    paddings = () if set(paddings) == {NO_PADDING} else paddings
    return Schema(tuple(tables), rows, widths, poolings, tuple(numbers[name] for name in features), bad_ids, paddings)
