"""The embedding kernels."""
