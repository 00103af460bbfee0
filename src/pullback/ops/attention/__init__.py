"""Attention with any mask and a trainable bias."""
