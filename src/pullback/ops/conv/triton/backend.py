"""The launchers, under the names that `reference.py` has. Importing this needs Triton.

All but backward-data serve depthwise layers only.
"""

from torch import Tensor

from pullback.ops.conv.backward_data import multiply
from pullback.ops.conv.call import IMAGE, RESPONSES, Convolution
from pullback.ops.conv.depthwise import depthwise
from pullback.ops.conv.depthwise_weight import depthwise_weight
from pullback.runtime.device import convolutions_allow_tf32

__all__ = ["backward_data", "backward_weight", "forward"]


def forward(call: Convolution) -> Tensor:
    depthwise(call, RESPONSES)
    return call.responses


def backward_weight(call: Convolution) -> Tensor:
    depthwise_weight(call)
    return call.weight


def backward_data(call: Convolution) -> Tensor:
    if call.is_depthwise:
        depthwise(call, IMAGE)
    else:
        multiply(call, convolutions_allow_tf32())
    return call.image
