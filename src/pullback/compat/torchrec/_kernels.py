"""What TorchRec calls a kernel: a group of shards, with their parameters and their optimizer's state under its keys.

The constructors of TorchRec's fused kernels build FBGEMM's module, so these call the constructors above those.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
    BatchedFusedEmbedding,
    BatchedFusedEmbeddingBag,
    EmbeddingFusedOptimizer,
)

from pullback.compat.fbgemm import PoolingMode
from pullback.compat.torchrec._shards import Shards


class _Kernel(nn.Module):
    _config: Any
    _pg: Any
    _pooling: int
    init_parameters: Callable[[], None]

    def _build(self, pooling: PoolingMode, device: torch.device | None) -> None:
        self._emb_module = Shards(self._config, pooling, torch.device("cpu") if device is None else device)
        self._optim = EmbeddingFusedOptimizer(self._config, self._emb_module, self._pg)

    def named_parameters_by_table(self) -> Iterator[tuple[str, nn.Parameter]]:
        shards = self._emb_module
        weights, states = shards.split_embedding_weights(), shards.get_optimizer_state()
        for name, stacked in shards.stacked_weights().items():
            parameter: Any = nn.Parameter(stacked, requires_grad=False)
            optimizer = EmbeddingFusedOptimizer(self._config, shards, self._pg, name, parameter, weights, states)
            parameter._in_backward_optimizers = [optimizer]
            yield name, parameter

    def flush(self) -> None:
        """TorchRec calls this before it saves, so a late bounds error comes first."""
        self._emb_module.tables.check_lookups()
        self._emb_module.flush()


class PooledKernel(_Kernel, BatchedFusedEmbeddingBag):
    def __init__(self, config: Any, pg: Any, device: torch.device | None, sharding_type: Any) -> None:
        BaseBatchedEmbeddingBag.__init__(self, config, pg, device, sharding_type)
        self._build(PoolingMode(self._pooling), device)
        self.init_parameters()


class SequenceKernel(_Kernel, BatchedFusedEmbedding):
    def __init__(self, config: Any, pg: Any, device: torch.device | None) -> None:
        BaseBatchedEmbedding.__init__(self, config, pg, device)
        self._build(PoolingMode.NONE, device)
        self.init_parameters()
