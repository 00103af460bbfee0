"""Embedding tables sharded over the ranks of torch.distributed, and checkpoints that any world size can load."""

from pullback.distributed._checkpoint import load_checkpoint, save_checkpoint
from pullback.distributed._exchange import RoutedBatch
from pullback.distributed._plan import Plan
from pullback.distributed._tables import ShardedEmbeddingTables

__all__ = ["Plan", "RoutedBatch", "ShardedEmbeddingTables", "load_checkpoint", "save_checkpoint"]
