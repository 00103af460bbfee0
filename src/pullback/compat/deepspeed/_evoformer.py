"""Stands in for `deepspeed.ops.deepspeed4science`."""

from collections.abc import Sequence

from torch import Tensor

from pullback.ops.attention.api import attention
from pullback.ops.attention.call import Call
from pullback.ops.attention.checks import check_term
from pullback.runtime.checks import check_tensor
from pullback.runtime.plan import planned


@planned
def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """Attention over `[B, N, L, H, D]`.

    `biases` holds an additive key mask `[B, N, 1, 1, L]` and a pair bias `[B, 1, H, L, L]`. Either may be None or
    left out, and each gets its gradient.
    """
    for name, tensor in (("Q", Q), ("K", K), ("V", V)):
        check_tensor(name, tensor)
        if tensor.ndim < 3:
            raise ValueError(f"{name} must be [B, N, L, H, D], but got shape {list(tensor.shape)}")
    if K.shape[:-3] != Q.shape[:-3] or K.shape[-2:] != Q.shape[-2:] or V.shape[:-1] != K.shape[:-1]:
        shapes = f"Q {list(Q.shape)}, K {list(K.shape)} and V {list(V.shape)}"
        raise ValueError(f"Q, K and V must be [B, N, L, H, D] with the same B, N, H and D, but got {shapes}")
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"biases must be a list of up to two tensors, but got {type(biases).__name__}")
    if len(biases) > 2:
        raise ValueError(f"biases must be a list of up to two tensors, but got {len(biases)}")
    q, k, v = (x.transpose(-3, -2) for x in (Q, K, V))
    for place, bias in enumerate(biases):
        if bias is not None:
            check_tensor(f"biases[{place}]", bias)
            check_term(f"biases[{place}]", bias, Call(q, k, v))
    return attention(q, k, v, bias=biases).transpose(-3, -2).contiguous()  # as DeepSpeed's is, whatever Q's strides
