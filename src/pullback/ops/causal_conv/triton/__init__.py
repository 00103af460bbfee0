"""The Triton kernels of causal convolutions."""
