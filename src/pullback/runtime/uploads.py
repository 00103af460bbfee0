"""Small tables of integers that kernels read: sent to the device once, and without a host wait."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pullback.runtime._torch_compat import current_raw_stream

Value = TypeVar("Value")

_immortal: dict[int, object] = {}


def keep_forever(value: object) -> None:
    """For a few bytes whose address the GPU may use at any later time."""
    _immortal[id(value)] = value


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_first_use_in_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError("this call must run once, with the same arguments and shapes, before a graph captures it")


def upload(values: Sequence[Any], device: torch.device) -> Tensor:
    staged = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


class Uploads:
    """Remembers what was built for the latest keys."""

    def __init__(self, most: int = 32) -> None:
        self._most = most
        self._built: OrderedDict[Hashable, tuple[int, Any]] = OrderedDict()

    def get(self, key: Hashable, device: torch.device, build: Callable[[], Value]) -> Value:
        # Only the stream that made a copy is sure to see it. A capture waits for every stream before it starts.
        stream = current_raw_stream(device.index) if device.type == "cuda" else 0
        capturing = is_capturing(device)
        key = (key, device)
        found = self._built.get(key)
        if found is None or (found[0] != stream and not capturing):
            refuse_first_use_in_capture(device)
            found = self._built[key] = (stream, build())
        self._built.move_to_end(key)
        if len(self._built) > self._most:
            self._built.popitem(last=False)
        if capturing:
            keep_forever(found)
        value: Value = found[1]
        return value
