"""Helpers that kernels of all families call. Private, and importing them needs Triton."""
