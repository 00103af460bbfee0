"""The checked arguments of the passes. Sequences are `[batch, channels, length]`, in either memory format."""

from typing import NamedTuple

from torch import Tensor

from pullback.ops.conv.memory_format import empty_in_format, is_channels_last
from pullback.runtime.plan import empty

WIDEST_FILTER = 8  # of the fused kernels, whose taps are unrolled


class CausalConvolution(NamedTuple):
    x: Tensor
    weight: Tensor  # [channels, width]. The last tap takes the current token.
    bias: Tensor | None
    documents: Tensor | None  # [batch, length]. A token reads only its own document's; a negative one gives 0.
    history: Tensor | None  # [batch, channels, width - 1]: what came before x, in its first token's document
    silu: bool


class Decoding(NamedTuple):
    """Some tokens that follow a state, which then takes them in."""

    x: Tensor
    state: Tensor  # [entries, channels, at least width - 1], the latest token last
    weight: Tensor
    bias: Tensor | None
    lengths: Tensor | None  # [batch]. If given, the state is a ring, and the next token goes to `length % its size`.
    entries: Tensor | None  # [batch]: each sample's, in the state. A negative one is skipped.
    silu: bool


def empty_like_sequence(x: Tensor, *_: object) -> Tensor:
    return empty_in_format(x, x.shape, is_channels_last(x))


def empty_gradients(dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> list[Tensor]:
    """Of x, the weight, and the bias if there is one."""
    return [empty_like_sequence(x), *[empty(own, own.shape) for own in (weight, bias) if own is not None]]
