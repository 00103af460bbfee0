"""GPU training kernels for PyTorch, written in Triton."""

from pullback import compat, coords, functional, nn, optim
from pullback.ops.attention.api import attention, attention_varlen, prepare_mask
from pullback.ops.conv.api import conv_backward_data

__version__ = "0.1.0"
__all__ = [
    "attention",
    "attention_varlen",
    "compat",
    "conv_backward_data",
    "coords",
    "functional",
    "nn",
    "optim",
    "prepare_mask",
]
