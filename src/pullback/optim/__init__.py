"""Optimizers that run inside the backward of `pullback.nn.EmbeddingTables`."""

from pullback.optim._built_in import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    PartialRowWiseAdam,
    PartialRowWiseLAMB,
    RowWiseAdagrad,
)
from pullback.optim._fused import FusedOptimizer, register_rule

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "FusedOptimizer",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RowWiseAdagrad",
    "register_rule",
]
