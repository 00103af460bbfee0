"""`WeightHolder`: a module whose `weight` is a table, which stays in host memory if that is its location."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pullback.ops.embedding.host_tensor import HostTensor, as_ordinary, as_saved, host_copy, host_empty

Location = Literal["device", "host"]


def check_location(location: object) -> None:
    if not isinstance(location, str) or location not in ("device", "host"):
        raise ValueError(f'location must be "device" or "host", but got {location!r}')


def empty_table(shape: Sequence[int], dtype: torch.dtype, device: torch.types.Device, location: Location) -> Tensor:
    like = torch.empty(0, dtype=dtype, device=device)
    return host_empty(shape, dtype, like.device) if location == "host" and not like.is_meta else like.new_empty(shape)


class WeightHolder(nn.Module):
    weight: Tensor
    location: Location = "device"

    def _host_weight(self) -> Tensor | None:
        """The parameter, if it is in host memory or will be. `fully_shard` puts a DTensor in its place."""
        weight = self._parameters.get("weight")
        is_planned = self.location == "host" and type(weight) is nn.Parameter and weight.is_meta
        return weight if is_planned or isinstance(weight, HostTensor) else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`fn` would put the whole table on the GPU. So it only shows, on an empty tensor, where it leads."""
        if (weight := self._host_weight()) is None:
            return super()._apply(fn, recurse)
        like = fn(weight.new_empty(0))
        if like.is_meta or weight.is_meta:
            values = empty_table(weight.shape, like.dtype, like.device, "host")
            self.weight = nn.Parameter(values, weight.requires_grad)
        elif (like.device, like.dtype) != (weight.device, weight.dtype):
            assert isinstance(weight, HostTensor)
            gradient, weight.grad = weight.grad, None
            weight.become(host_copy(weight, like.device, like.dtype))
            weight.grad = None if gradient is None else fn(gradient)
        elif like.is_cpu and like.is_shared():
            raise NotImplementedError('a table with location="host" cannot be shared between processes')
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (key := f"{prefix}weight") in destination:
            destination[key] = as_saved(destination[key])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """With `assign=True` too, a table keeps its location."""
        weight, saved = self._host_weight(), state_dict.get(key := f"{prefix}weight")
        if rest[0].get("assign_to_params_buffers") and isinstance(saved, Tensor):
            device = saved.device if weight is None or weight.is_meta else weight.device
            state_dict[key] = as_ordinary(saved) if weight is None else host_copy(saved, device)
        super()._load_from_state_dict(state_dict, prefix, *rest)
