"""Launches on meta tensors, for `compile_only.compile_for`."""

from meta_launches._attention import attention, attention_call, hoppers
from meta_launches._causal_conv import causal_convolution
from meta_launches._conv import columns, convolution, sliding, sliding_layer
from meta_launches._embedding import embedding
from meta_launches._sparse import sparse

__all__ = [
    "attention",
    "attention_call",
    "causal_convolution",
    "columns",
    "convolution",
    "embedding",
    "hoppers",
    "sliding",
    "sliding_layer",
    "sparse",
]
