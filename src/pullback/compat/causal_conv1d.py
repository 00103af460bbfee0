"""The causal-conv1d package's two functions, under its names. It needs no compiler, and not that package."""

from pullback.ops.causal_conv.api import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
