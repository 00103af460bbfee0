"""`Embedding` and `EmbeddingBag`: torch's modules, with its arguments and state dicts, on pullback's kernels."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from pullback.nn._embedding import Table, checked_schema
from pullback.nn._table_module import TableModule, checked_cache_bytes
from pullback.nn._weight_holder import Location, WeightHolder, check_location, empty_table
from pullback.ops.embedding.api import Destination
from pullback.ops.embedding.call import BadIds
from pullback.ops.embedding.checks import check_vector
from pullback.ops.embedding.host_tensor import host_copy
from pullback.ops.embedding.ops import is_plain
from pullback.ops.embedding.unpooled import by_frequency, pooled
from pullback.runtime._torch_compat import cached_lengths, uncompiled
from pullback.runtime.checks import check_device, check_float_dtype, check_index_dtype, check_tensor

NAME = "weight"  # of the table, in errors and in an optimizer's state dict
MODES = ("sum", "mean", "max")


class _OwnWeight:
    """It holds no cycle, and serves a backward that outlives the module."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._parameters = weakref.ref(module), module._parameters

    def __call__(self) -> list[Tensor]:
        if (weight := self._parameters.get("weight")) is None:  # under a parametrization
            weight = self._module().weight  # type: ignore[union-attr, assignment]
        return [weight]  # type: ignore[list-item]


class _SingleTable(TableModule, WeightHolder):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool
    _followed: tuple[Any, ...]  # the attributes that `_schema` was made for

    def _first_weight(
        self, table: Table, given: Tensor | None, device: torch.types.Device, cache_bytes: int
    ) -> tuple[Tensor, int]:
        """Checks come first. torch's constructor then takes it as `_weight`."""
        shape, dtype = (table.rows, table.dim), table.dtype or torch.get_default_dtype()
        if given is not None:
            check_tensor("_weight", given)
            check_float_dtype("_weight", dtype := given.dtype)
            if given.shape != shape:
                raise ValueError(f"_weight must have shape {list(shape)}, but has {list(given.shape)}")
        on_host = table.location == "host"
        cache_bytes = checked_cache_bytes(cache_bytes, [table.dim * dtype.itemsize] * on_host)
        if given is None:
            return empty_table(shape, dtype, device, table.location), cache_bytes
        if not on_host or given.is_meta:
            return given.contiguous(), cache_bytes
        return host_copy(given, None if device is None else torch.empty(0, device=device).device), cache_bytes

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        *args: Any,
        device: torch.types.Device = None,
        location: Location = "device",
        cache_bytes: int = 0,
        **kwargs: Any,
    ) -> Any:
        """As torch's. With `location="host"`, `embeddings` are copied there without passing through `device`."""
        check_location(location)
        module = super().from_pretrained(embeddings, *args, **kwargs)  # type: ignore[misc]
        if location == "device":
            return module.to(device)
        table = Table(module.num_embeddings, module.embedding_dim, location=location)
        values, module._cache_bytes = module._first_weight(table, embeddings, device, cache_bytes)
        module.location, module.weight = location, nn.Parameter(values, module.weight.requires_grad)
        module._make_table_set()
        return module

    @property
    def _pooling(self) -> Any:
        return "none"

    def _attributes(self) -> tuple[Any, ...]:
        weight = self._parameters.get("weight")
        shape = (self.num_embeddings, self.embedding_dim) if weight is None else weight.shape
        return *shape, self._pooling, self.padding_idx

    def _follow_attributes(self, for_optimizer: bool = False) -> None:
        """As with torch's modules, a user may resize the weight, or change `padding_idx` or `mode`."""
        if self._attributes() != self._followed:
            self._start_over(for_optimizer)

    @uncompiled
    def _start_over(self, for_optimizer: bool = False) -> None:
        rows, dim, pooling, padding_idx = attributes = self._attributes()
        schema = checked_schema({NAME: Table(rows, dim, pooling, padding_idx=padding_idx)}, None, BadIds(reported=True))
        if "_table_set" in vars(self) and (optimizer := self._table_set.optimizer) is not None:
            if not for_optimizer:
                raise RuntimeError("the weight's shape, the mode or padding_idx has changed, so make a new optimizer")
            optimizer.detach()
        self._schema, self._followed = schema, attributes
        self._make_table_set()

    @property
    def _plain_gradient(self) -> Destination:  # type: ignore[override]
        return "sparse" if self.sparse else "dense"

    @property
    def _holders(self) -> Mapping[str, Any]:
        return {NAME: self}

    def _weights(self) -> Callable[[], list[Tensor]]:
        return _OwnWeight(self)

    def _check_ids(self, ids: Tensor) -> None:
        check_tensor("input", ids)
        check_index_dtype("input", ids.dtype)
        check_device("input", ids.device, "the weight's", self.weight.device)
        if self.location == "host" and is_plain([self.weight], ids):
            self._table_set.cache.next_address = ids.data_ptr()

    def _renorm(self, ids: Tensor) -> None:
        if self.max_norm is not None:
            # Bad ids are left for the lookup to report.
            rows = ids.clamp(0, len(self.weight) - 1)
            torch.embedding_renorm_(self.weight.detach(), rows, self.max_norm, self.norm_type)

    def _rows(self, ids: Tensor, offsets: Tensor) -> Tensor:
        rows = self._forward(ids, offsets, None, None, None)
        return by_frequency(rows, ids) if self.scale_grad_by_freq else rows

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._table_set.before_saving()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", location='host'" * (self.location == "host")


def _even_offsets(ids: Tensor, bags: int, length: int) -> Tensor:
    if torch.compiler.is_compiling() or not isinstance(length, int) or length == 0:
        return torch.arange(bags + 1, device=ids.device) * length
    return torch.arange(0, bags * length + 1, length, device=ids.device)  # one launch fewer


class Embedding(_SingleTable, nn.Embedding):
    """`torch.nn.Embedding`. An optimizer from `pullback.optim` trains it with no dense gradient.

    Args:
        location: `"host"` keeps the weight and its optimizer's state in pinned host memory.
        cache_bytes: Of the GPU's memory, for a host table's hot rows. With 0 there is room for one batch's.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        location: Location = "device",
        cache_bytes: int = 0,
    ) -> None:
        table = Table(num_embeddings, embedding_dim, dtype=dtype, padding_idx=padding_idx, location=location)
        weight, cache_bytes = self._first_weight(table, _weight, device, cache_bytes)
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, *settings, weight, _freeze)
        self.location, self._cache_bytes = location, cache_bytes
        if _weight is None:
            self.reset_parameters()
        self._start_over()

    def forward(self, input: Tensor) -> Tensor:
        """`input` holds ids, in any shape. The result has one more axis, of `embedding_dim`."""
        if isinstance(input, Tensor) and input.layout == torch.jagged:
            shortest, longest = cached_lengths(input)
            bounds = input.offsets(), input.lengths()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self.forward(input.values()), *bounds, 1, shortest, longest)
        self._renorm(ids := self._flat(input))
        rows = self._rows(ids, _even_offsets(ids, 1, ids.shape[0]))
        return rows.view(*input.shape, rows.shape[1])

    def prefetch(self, input: Tensor) -> None:
        """Start to fetch a later lookup's rows of a host table, on another stream. It changes no result."""
        ids = self._flat(input)
        self._prefetch(ids, _even_offsets(ids, 1, ids.shape[0]), None, None)

    def _flat(self, input: Tensor) -> Tensor:
        self._follow_attributes()
        self._check_ids(input)
        return input.reshape(-1)


class EmbeddingBag(_SingleTable, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with the keywords of `Embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        location: Location = "device",
        cache_bytes: int = 0,
    ) -> None:
        _check_mode(mode)
        table = Table(num_embeddings, embedding_dim, dtype=dtype, padding_idx=padding_idx, location=location)
        weight, cache_bytes = self._first_weight(table, _weight, device, cache_bytes)
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        nn.EmbeddingBag.__init__(
            self, num_embeddings, embedding_dim, *settings, weight, include_last_offset, padding_idx
        )
        self.location, self._cache_bytes = location, cache_bytes
        if _weight is None:
            self.reset_parameters()
        self._start_over()

    @property
    def _pooling(self) -> Any:
        """A gradient that differs among a bag's ids by more than a weight takes a row for each."""
        _check_mode(self.mode)
        return "none" if self.mode == "max" or self.scale_grad_by_freq else self.mode

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """`input` is `[bags, length]`, jagged, or flat with the `offsets` at which its bags start."""
        ids, offsets, weights = self._bags(input, offsets, per_sample_weights)
        self._renorm(ids)
        if self._schema.is_pooled:
            return self._forward(ids, offsets, weights, None, None)
        return pooled(self._rows(ids, offsets), ids, offsets, weights, self.mode, self._schema.padding_of(0))

    def prefetch(self, input: Tensor, offsets: Tensor | None = None) -> None:
        """As `Embedding.prefetch`."""
        self._prefetch(*self._bags(input, offsets, None)[:2], None, None)

    def _bags(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        """Flat, and with the last offset."""
        self._follow_attributes()
        if weights is not None:
            if self.mode == "max":
                raise ValueError('per_sample_weights must be None with mode="max"')
            if not isinstance(weights, Tensor) or not isinstance(input, Tensor) or weights.shape != input.shape:
                found = [list(own.shape) if isinstance(own, Tensor) else type(own).__name__ for own in (input, weights)]
                raise ValueError(f"per_sample_weights must have the shape of input, {found[0]}, but got {found[1]}")
        if isinstance(input, Tensor) and input.layout == torch.jagged:
            if input.ndim != 2 or offsets is not None or input.lengths() is not None:  # type: ignore[attr-defined]
                raise ValueError("a jagged input must have 2 axes and no holes, and offsets must be None")
            ids, offsets, weights = input.values(), input.offsets(), None if weights is None else weights.values()  # type: ignore[attr-defined]
            self._check_ids(ids)
            return ids, cast(Tensor, offsets), weights
        self._check_ids(input)
        if input.ndim not in (1, 2) or (input.ndim == 1) == (offsets is None):
            raise ValueError(
                "input must be [bags, length] with offsets=None, or flat with offsets, but has shape "
                f"{list(input.shape)} {'without' if offsets is None else 'with'} offsets"
            )
        if offsets is None:
            offsets = _even_offsets(input, input.shape[0], input.shape[1])
        else:
            check_vector("offsets", offsets, input.device)
            check_index_dtype("offsets", offsets.dtype)
            last = [] if self.include_last_offset else [offsets.new_full((1,), input.shape[0])]
            # The lookup reports a negative offset, and so a first one that is not 0.
            offsets = torch.cat([-offsets[:1].abs(), offsets[1:], *last])
        return input.reshape(-1), offsets, None if weights is None else weights.reshape(-1)


def _check_mode(mode: object) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f'mode must be "sum", "mean" or "max", but got {mode!r}')
