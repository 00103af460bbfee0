"""Convolution backward-data, depthwise convolution, fold and unfold."""
