"""Modules."""

from pullback.nn._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from pullback.nn._embedding import EmbeddingTables, Table
from pullback.nn._single_table import Embedding, EmbeddingBag
from pullback.switching.convolutions import swap_convolutions

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "Table",
    "swap_convolutions",
]
