"""A lookup holds one rank's kernels for one type of sharding. This is where each group of tables gets its kernel."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup, GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.sharding.dp_sharding import BaseDpEmbeddingSharding
from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding
from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding
from torchrec.distributed.types import ShardingStrategy, ShardingType

from pullback.compat.torchrec._kernels import PooledKernel, SequenceKernel


def _is_ours(config: Any, device: torch.device | None, env: Any) -> bool:
    """A group of `fused_uvm` tables is named `fused` too. On the meta device nothing runs."""
    if config.compute_kernel != EmbeddingComputeKernel.FUSED or (device is not None and device.type == "meta"):
        return False
    # Both free FBGEMM's flat buffer between the forward and the backward.
    if getattr(env, "sharding_strategy", None) == ShardingStrategy.FULLY_SHARDED:
        raise NotImplementedError("pullback.compat.torchrec does not support ShardingStrategy.FULLY_SHARDED")
    if stashed := [table.name for table in config.embedding_tables if table.stash_weights]:
        raise NotImplementedError(f"pullback.compat.torchrec does not support stash_weights, which {stashed} set")
    return True


def for_default_stream(out: Tensor) -> Tensor:
    """`TrainPipelineFusedSparseDist` looks up on a side stream, which could reuse `out` while the model reads it."""
    if out.is_cuda and not torch.compiler.is_compiling():
        out.record_stream(torch.cuda.default_stream(out.device))
    return out


class PooledLookup(GroupedPooledEmbeddingsLookup):
    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        return for_default_stream(super().forward(*arguments, **options))

    def _create_embedding_kernel(
        self, config: Any, device: torch.device | None, pg: Any, sharding_type: Any, env: Any
    ) -> Any:
        if _is_ours(config, device, env):
            return PooledKernel(config, pg, device, sharding_type)
        return super()._create_embedding_kernel(config, device, pg, sharding_type, env)

    def _forward_with_vbe_merging(self, features_by_group: list[Any], device: torch.device) -> Tensor:
        """Variable batch sizes over several groups. One `cat` takes the place of writes into a shared `vbe_output`."""
        by_group = []
        for out, config, features in zip(
            self._forward(features_by_group), self.grouped_configs, features_by_group, strict=True
        ):
            sizes_by_rank = zip(*features.stride_per_key_per_rank(), strict=True)
            dims = config.embedding_dims()
            by_group.append(out.split([sum(map(operator.mul, sizes, dims)) for sizes in sizes_by_rank]))
        return torch.cat([*itertools.chain.from_iterable(zip(*by_group, strict=True))])


class SequenceLookup(GroupedEmbeddingsLookup):
    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        return for_default_stream(super().forward(*arguments, **options))

    def _create_embedding_kernel(self, config: Any, pg: Any, device: torch.device | None, env: Any = None) -> Any:
        if not _is_ours(config, device, env):
            return super()._create_embedding_kernel(config, pg, device, env)
        if any(table.compute_kernel == EmbeddingComputeKernel.FUSED_UVM_CACHING for table in config.embedding_tables):
            self._need_prefetch = True
        return SequenceKernel(config, pg, device)


# A sharding's own `create_lookup` names TorchRec's class, and would allocate FBGEMM's tables.


def pooled_lookup(sharding: Any) -> Any:
    if isinstance(sharding, BaseDpEmbeddingSharding):  # its kernel is `dense`
        return sharding.create_lookup()
    # Told that a table's rows are split, a kernel sums, and the collection divides for a mean.
    if isinstance(sharding, (BaseTwRwEmbeddingSharding, BaseGridEmbeddingSharding)):
        configs, split = sharding._grouped_embedding_configs_per_rank[sharding._rank], ShardingType.TABLE_ROW_WISE
    else:
        configs = sharding._grouped_embedding_configs
        split = ShardingType.ROW_WISE if isinstance(sharding, BaseRwEmbeddingSharding) else None
    return PooledLookup(configs, sharding._device, sharding._pg, sharding_type=split, env=sharding._env)


def sequence_lookup(sharding: Any) -> Any:
    if isinstance(sharding, BaseDpEmbeddingSharding):
        return sharding.create_lookup()
    return SequenceLookup(sharding._grouped_embedding_configs, sharding._pg, sharding._device, sharding._env)
