"""`Shards`: the FBGEMM drop-in, holding the shards that one rank has of a group of TorchRec's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import Tensor, nn
from torchrec.distributed.embedding_types import compute_kernel_to_embedding_location
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from pullback.compat.fbgemm import ComputeDevice, EmbeddingLocation, PoolingMode, SplitTableBatchedEmbeddingBagsCodegen
from pullback.nn import EmbeddingTables, Table
from pullback.nn._weight_holder import empty_table
from pullback.optim import RowWiseAdagrad
from pullback.runtime.host_memory import check_host_memory


class _TakenForFbgemms(fbgemm.SplitTableBatchedEmbeddingBagsCodegen):
    """TorchRec passes over other classes in silence: `DMPCollection.sync` would leave its replicas to drift apart."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            raise AttributeError(f"pullback.compat.torchrec does not support what needs FBGEMM's {name}") from None


class Shards(SplitTableBatchedEmbeddingBagsCodegen, _TakenForFbgemms):
    """A shard with no rows is given one, which TorchRec never sees."""

    prefetch_pipeline = True  # a prefetch is always safe. Without this, TorchRec logs an error at each.

    def __init__(self, config: Any, pooling: PoolingMode, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise NotImplementedError(f"pullback.compat.torchrec does not support the device {device}")
        shards, on_gpu = config.embedding_tables, device.type == "cuda"
        self.table_names = [shard.name for shard in shards]
        self._rows = [shard.local_rows for shard in shards]
        self._numbers = _numbers_by_table(shards)
        compute_device = ComputeDevice.CUDA if on_gpu else ComputeDevice.CPU
        specs = [(max(own.local_rows, 1), own.local_cols, _location(own, on_gpu), compute_device) for own in shards]
        # FBGEMM's constructor draws nothing, so one seed gives the same first weights on both.
        with torch.random.fork_rng([device] if on_gpu else []):
            super().__init__(
                specs,
                [number for number, shard in enumerate(shards) for _ in range(shard.num_features())],
                weights_precision=data_type_to_sparse_type(config.data_type),
                pooling_mode=pooling,
                device=device,
                **config.fused_params or {},
            )

    def _new_tables(
        self, tables: Mapping[str, Table], features: Sequence[str], device: torch.device, **options: Any
    ) -> EmbeddingTables:
        """Errors name TorchRec's tables. Column-wise shards of one table lie end to end, as one parameter."""
        names = {old: f"{self.table_names[number]}, local shard {number}" for number, old in enumerate(tables)}
        renamed = {names[old]: table for old, table in tables.items()}
        module = super()._new_tables(renamed, [names[old] for old in features], torch.device("meta"), **options)
        dtype, on_host = options["dtype"], [own for own in tables.values() if own.location == "host"]
        check_host_memory(sum(own.rows * own.row_bytes(dtype) for own in on_host), "the fused_uvm tables")
        for numbers in self._numbers.values():
            holders = [module[names[f"table_{number}"]] for number in numbers]
            shape = len(holders), *holders[0].weight.shape
            stacked = empty_table(shape, dtype, device, holders[0].location).zero_()
            for place, holder in enumerate(holders):
                holder.weight = nn.Parameter(stacked[place])
        return module

    def stacked_weights(self) -> dict[str, Tensor]:
        """For each table, a view of its shards, one below the other."""
        weights, stacked = self.split_embedding_weights(), {}
        for name, numbers in self._numbers.items():
            rows, dim = (first := weights[numbers[0]]).shape
            stacked[name] = first.as_strided((len(numbers) * rows, dim), (dim, 1))
        return stacked

    def split_embedding_weights(self) -> list[Tensor]:
        return [weight[:rows] for weight, rows in zip(super().split_embedding_weights(), self._rows, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        found = zip(super().get_optimizer_state(), self._rows, strict=False)  # SGD has none
        return [{name: state[:rows] for name, state in states.items()} for states, rows in found]

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zero the rows that managed collisions have evicted. As in FBGEMM, only under row-wise Adagrad."""
        if not isinstance(self._fused, RowWiseAdagrad):
            return
        weights, states = self.split_embedding_weights(), self.get_optimizer_state()
        bounds = pruned_indices_offsets.tolist()
        for number, part in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            for tensor in (weights[number], states[number]["sum"]):
                tensor.index_fill_(0, pruned_indices[bounds[part] : bounds[part + 1]], 0)


def _numbers_by_table(shards: Sequence[Any]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, shard in enumerate(shards):
        numbers.setdefault(shard.name, []).append(number)
    for name, own in numbers.items():
        shapes = [(shards[number].local_rows, shards[number].local_cols) for number in own]
        if len(set(shapes)) > 1:
            raise ValueError(
                f"TorchRec makes one parameter of the shards that a rank has of table {name!r}, so they must have "
                f"one shape, but have {shapes}"
            )
    return numbers


def _location(shard: Any, on_gpu: bool) -> EmbeddingLocation:
    location = EmbeddingLocation(compute_kernel_to_embedding_location(shard.compute_kernel))
    return EmbeddingLocation.HOST if location == EmbeddingLocation.DEVICE and not on_gpu else location
