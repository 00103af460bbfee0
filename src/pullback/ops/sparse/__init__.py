"""Block layouts, and softmax and matmul over their compressed tensors."""
