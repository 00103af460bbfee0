"""Coordinate transforms, views made of them, and a gather and a scatter-add through any view."""

from pullback.coords._autograd import gather, scatter_add
from pullback.coords._transforms import Embed, Freeze, Merge, Pad, PassThrough, Slice, UnMerge
from pullback.coords._view import View

__all__ = ["Embed", "Freeze", "Merge", "Pad", "PassThrough", "Slice", "UnMerge", "View", "gather", "scatter_add"]
