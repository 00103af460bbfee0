"""Attention for Hopper, in Gluon: persistent and warp-specialized, with TMA and WGMMA."""
