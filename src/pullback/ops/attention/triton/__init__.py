"""Attention for any GPU, in Triton."""
