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
from pullback.switching.convolutions import swap_convolutions

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "EmbeddingTables",
    "Table",
    "swap_convolutions",
]
