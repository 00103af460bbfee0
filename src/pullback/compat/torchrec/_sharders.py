"""The sharders, and the sharded collections that they make. Only the lookups differ from TorchRec's."""

import warnings
from typing import Any

import torch
from torchrec.distributed import embedding, embeddingbag, sharding_plan
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder

from pullback.compat.torchrec._lookups import pooled_lookup, sequence_lookup


class ShardedEmbeddingBagCollection(embeddingbag.ShardedEmbeddingBagCollection):
    def _create_lookups(self) -> None:
        self._lookups.extend(map(pooled_lookup, self._embedding_shardings))
        if tables := self._wrongly_pooled():
            # Putting it right would change what a model that was trained on FBGEMM computes.
            warnings.warn(
                f"Under this plan TorchRec pools tables {tables} wrongly, on FBGEMM's kernels as on pullback's. "
                "Shard tables with mean pooling table-wise or column-wise",
                RuntimeWarning,
                stacklevel=2,
            )

    def _wrongly_pooled(self) -> list[str]:
        """A grid only sums. One row-wise mean has every table but the row-wise sums divided by its bags' lengths."""
        types = {name: own.sharding_type for name, own in self.module_sharding_plan.items()}
        means = {own.name for own in self._embedding_bag_configs if own.pooling.name == "MEAN"}
        by_row = {name for name, own in types.items() if own in ("row_wise", "table_row_wise")}
        grid_means = {name for name in means if types[name] == "grid_shard"}
        return sorted(types.keys() - by_row - grid_means if means & by_row else grid_means)


class ShardedEmbeddingCollection(embedding.ShardedEmbeddingCollection):
    def _create_lookups(self) -> None:
        for sharding in self._sharding_type_to_sharding.values():
            self._lookups.append(lookup := sequence_lookup(sharding))
            if self.enable_embedding_update and sharding.enable_embedding_update:  # for TorchRec's virtual tables
                self._updates.append(sharding.create_update(lookup))


class EmbeddingBagCollectionSharder(embeddingbag.EmbeddingBagCollectionSharder):
    """TorchRec's sharder, with its arguments. `fused`, `fused_uvm` and `fused_uvm_caching` tables run on pullback."""

    def shard(
        self,
        module: torch.nn.Module,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingBagCollection:
        return ShardedEmbeddingBagCollection(
            module,
            params,
            env,
            self.fused_params,
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )


class EmbeddingCollectionSharder(embedding.EmbeddingCollectionSharder):
    """TorchRec's sharder, with its arguments. `fused`, `fused_uvm` and `fused_uvm_caching` tables run on pullback."""

    def shard(
        self,
        module: torch.nn.Module,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingCollection:
        return ShardedEmbeddingCollection(
            module,
            params,
            env,
            self.fused_params,
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            use_index_dedup=self._use_index_dedup,
            module_fqn=module_fqn,
        )


def get_default_sharders(
    fused_params: dict[str, Any] | None = None, qcomm_codecs_registry: dict[str, Any] | None = None
) -> list[Any]:
    """TorchRec's default sharders, with pullback's for the two collections, also inside those that wrap them.

    The arguments go to pullback's two sharders.
    """
    bags = EmbeddingBagCollectionSharder(fused_params, qcomm_codecs_registry)
    sequences = EmbeddingCollectionSharder(fused_params, qcomm_codecs_registry)
    codecs = {"qcomm_codecs_registry": qcomm_codecs_registry}
    ours = (
        bags,
        sequences,
        FeatureProcessedEmbeddingBagCollectionSharder(bags, **codecs),
        ManagedCollisionEmbeddingBagCollectionSharder(bags, **codecs),
        ManagedCollisionEmbeddingCollectionSharder(sequences, **codecs),
    )
    by_module = {sharder.module_type: sharder for sharder in ours}
    return [by_module.get(sharder.module_type, sharder) for sharder in sharding_plan.get_default_sharders()]
