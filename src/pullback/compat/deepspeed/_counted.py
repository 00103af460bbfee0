"""A tensor that counts writes through `.data` too, so that a change on a GPU is noticed without reading it."""

from typing import Any

import torch
from torch import Tensor, nn


class _Counted(Tensor):
    # As with a parameter, all results are plain tensors. So are copies and pickles.
    __torch_function__ = nn.Parameter.__torch_function__

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def counting_writes(tensor: Tensor) -> Tensor:
    """The same object where that can be, since DDP keeps hold of a module's buffers."""
    if tensor.is_inference():  # it has no counter
        with torch.inference_mode(False):
            tensor = tensor.clone()
    if type(tensor) is Tensor:
        tensor.__class__ = _Counted
    return tensor
