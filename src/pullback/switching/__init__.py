"""Catching a model's own calls of torch, and giving those that gain to our kernels."""
