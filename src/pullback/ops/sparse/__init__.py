"""Softmax and matmul over the compressed tensors of a block layout."""
