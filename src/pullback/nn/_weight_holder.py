"""`WeightHolder`: a module whose `weight` is a table, which stays in host memory if that is its location."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pullback.ops.embedding.host_tensor import HostTensor, as_saved, host_copy, host_empty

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
        if (weight := self._host_weight()) is None or ((like := fn(weight.new_empty(0))).is_meta and weight.is_meta):
            return super()._apply(fn, recurse)
        if like.is_meta or weight.is_meta:
            values = empty_table(weight.shape, like.dtype, like.device, "host")
            self.weight = nn.Parameter(values, weight.requires_grad)
        elif (like.device, like.dtype) != (weight.device, weight.dtype):
            assert isinstance(weight, HostTensor)
            gradient, weight.grad = weight.grad, None
            weight.become(host_copy(weight, like.device, like.dtype))
            weight.grad = None if gradient is None else fn(gradient)
        elif like.is_cpu and like.is_shared():
            weight.share_memory_()
        converted, self._parameters["weight"] = self._parameters["weight"], None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = converted

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (key := f"{prefix}weight") in destination:
            destination[key] = as_saved(destination[key])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """With `assign=True` too, a table keeps its location."""
        weight, saved = self._host_weight(), state_dict.get(key := f"{prefix}weight")
        if rest[0].get("assign_to_params_buffers") and isinstance(saved, Tensor):
            if weight is not None:
                state_dict[key] = host_copy(saved, saved.device if weight.is_meta else weight.device)
            elif isinstance(saved, HostTensor):
                state_dict[key] = saved.detach().clone()
        super()._load_from_state_dict(state_dict, prefix, *rest)
