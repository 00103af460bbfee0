"""Checks of the arguments, under the names that the causal-conv1d package gives them."""

from collections.abc import Sequence

from torch import Tensor

from pullback.runtime.checks import check_device, check_float_dtype, check_index_dtype, check_tensor, surely

MAX_LENGTH = 2**30


def checked_filter(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, ranks: Sequence[int]
) -> bool:
    """Returns whether SiLU follows."""
    check_tensor("x", x)
    check_float_dtype("x", x.dtype)
    if x.ndim not in ranks:
        raise ValueError(f"x must be [batch, dim, seqlen]{' or [batch, dim]' * (2 in ranks)}, but is {list(x.shape)}")
    if surely(x.shape[-1] > MAX_LENGTH):
        raise ValueError(f"x must have at most {MAX_LENGTH} tokens, but has {x.shape[-1]}")
    check_tensor("weight", weight)
    if weight.ndim != 2 or weight.shape[1] < 1:
        raise ValueError(f"weight must be [dim, width], with a width of at least 1, but is {list(weight.shape)}")
    check_operand("weight", weight, x, (x.shape[1], weight.shape[1]))
    check_operand("bias", bias, x, x.shape[1:2])
    if activation is not None and (not isinstance(activation, str) or activation not in ("silu", "swish")):
        raise NotImplementedError(f'activation must be None, "silu" or "swish", but got {activation!r}')
    return activation is not None


def check_operand(name: str, tensor: Tensor | None, x: Tensor, shape: Sequence[int], is_index: bool = False) -> None:
    if tensor is not None:
        check_tensor(name, tensor)
        (check_index_dtype if is_index else check_float_dtype)(name, tensor.dtype)
        check_device(name, tensor.device, "x's", x.device)
        if tensor.ndim != len(shape) or any(own != size for own, size in zip(tensor.shape, shape, strict=True)):
            raise ValueError(f"{name} must have shape {list(shape)}, but has {list(tensor.shape)}")
