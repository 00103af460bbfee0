"""Attention's kernels for Hopper, in Gluon. `tiles.py` says which calls they serve."""
