"""Optimizers for the tables of `pullback.nn`, which sum and apply each row's gradient in one pass."""

from pullback.optim._built_in import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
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
    "AdamW",
    "FusedOptimizer",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RowWiseAdagrad",
    "register_rule",
]
