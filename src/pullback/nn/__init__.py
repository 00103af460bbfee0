"""Modules."""

from pullback.nn._embedding import EmbeddingTables, Table

__all__ = ["EmbeddingTables", "Table"]
