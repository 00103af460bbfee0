"""The block-sparse kernels."""
