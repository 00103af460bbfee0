"""Convolution dgrad, depthwise convolution, fold and unfold."""
