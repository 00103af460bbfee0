"""Attention's portable kernels, in Triton."""
