"""`HostTensor`: a table, or an optimizer's state, in host memory.

It is a tensor of the module's device whose storage is mapped host memory, so kernels and torch's operators take it like
any other. Its latest rows may be in a cache on the GPU (`cache.py`). So every operator that is given it, or a view of
it, first has that cache written back.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from pullback.runtime._torch_compat import alias_as, are_aliases, without_subclass_dispatch
from pullback.runtime.host_memory import check_host_memory, mapped_bytes
from pullback.runtime.pickles import pickled_as
from pullback.runtime.trees import leaves, mapped

aten = torch.ops.aten

# These read no values, and a training step may call them.
_UNREAD = {
    *(aten.detach, aten.alias, aten.view, aten.view_as, aten.expand, aten.select, aten.slice, aten.as_strided),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.empty_like, aten.zeros_like),
}


class Cache(Protocol):
    def flush(self) -> None: ...

    def release(self) -> None: ...


class HostMemory:
    """What a tensor and its views share."""

    def __init__(self, on_cpu: Tensor, device: torch.device) -> None:
        self.on_cpu, self.device = on_cpu, device
        self.cache: Cache | None = None

    def flush(self, for_cpu: bool) -> None:
        if self.cache is not None:
            self.cache.flush()
        if for_cpu and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class HostTensor(Tensor):
    memory: HostMemory

    @staticmethod
    def of(values: Tensor, memory: HostMemory) -> "HostTensor":
        tensor = alias_as(HostTensor, values)
        tensor.memory = memory
        return tensor

    def flushed(self) -> Tensor:
        """As an ordinary tensor, which is up to date until the next lookup."""
        self.memory.flush(self.is_cpu)
        return alias_as(Tensor, self)

    def on_cpu(self) -> "HostTensor":
        """A view, not a copy."""
        with torch.inference_mode(False):
            whole = self.memory.on_cpu.view(self.dtype)
            return HostTensor.of(whole.as_strided(self.shape, self.stride(), self.storage_offset()), self.memory)

    def become(self, other: "HostTensor") -> None:
        """In place, as a module's `to` changes its parameters."""
        Tensor.data.__set__(self, alias_as(Tensor, other))  # type: ignore[attr-defined]
        self.memory = other.memory

    @property
    def data(self) -> Tensor:
        data: Tensor = super().data
        return data

    @data.setter
    def data(self, values: Tensor) -> None:
        is_own = isinstance(values, HostTensor) and values.memory is self.memory and values.device == self.device
        self.become(values if isinstance(values, HostTensor) and is_own else host_copy(values))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.namespace == "pullback":  # ours use the cache
            with without_subclass_dispatch():
                return func(*args, **kwargs or {})
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], HostTensor):
            raise NotImplementedError(f"a tensor in host memory keeps its shape and its storage, so it has no {func}")
        if (
            func is aten.copy_.default and isinstance(args[1], Tensor) and (args[0].is_cpu or args[1].is_cpu)
        ):  # from host to host
            given, args = args, mapped(lambda own: own.on_cpu() if isinstance(own, HostTensor) else own, args)
            func(*mapped(lambda own: own.flushed() if isinstance(own, HostTensor) else own, args), **kwargs or {})
            return given[0]
        ours = [own for own in leaves((args, kwargs)) if isinstance(own, HostTensor)]
        is_read = func.overloadpacket not in _UNREAD
        plain = {id(own): own.flushed() if is_read else alias_as(Tensor, own) for own in ours}

        def wrapped(result: Any) -> Any:
            for own in ours if type(result) is Tensor and result.layout == torch.strided else ():
                if result is plain[id(own)]:
                    return own
                if are_aliases(result, plain[id(own)]):
                    return HostTensor.of(result, own.memory)
            return result

        args, kwargs = mapped(lambda own: plain.get(id(own), own), (args, kwargs or {}))
        return mapped(wrapped, func(*args, **kwargs))

    # torch serves these from a tensor's memory, and not by an operator.

    def data_ptr(self) -> int:
        return self.flushed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.flushed().untyped_storage()

    def tolist(self) -> Any:
        return self.on_cpu().flushed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.flushed().requires_grad_(self.requires_grad).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A state dict's entries are saved as ordinary tensors."""
        values, is_parameter = self.on_cpu().flushed(), isinstance(self, Parameter)
        if self.is_cpu and not is_parameter:
            return values.__reduce_ex__(protocol)
        return _restored, (values, self.new_empty(0), is_parameter, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.is_cpu and not isinstance(self, Parameter):
            return self.flushed().clone()
        return _restored(self, self, isinstance(self, Parameter), self.requires_grad)


@pickled_as("pullback.host_tensor.restored")
def _restored(values: Tensor, like: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    """`like` has the device, as a tensor so that `map_location` moves it."""
    copy = host_copy(values, like.device)
    return Parameter(copy, requires_grad) if is_parameter else copy


torch.serialization.add_safe_globals([_restored])


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> HostTensor:
    check_host_memory(nbytes := math.prod(shape) * dtype.itemsize, f"a table or state of shape {list(shape)}")
    on_cpu, values = mapped_bytes(nbytes, device)
    return HostTensor.of(values.view(dtype).view(tuple(shape)), HostMemory(on_cpu, values.device))


def host_copy(values: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> HostTensor:
    """It does not pass through the GPU's memory."""
    copy = host_empty(values.shape, dtype or values.dtype, device or values.device)
    if not values.is_meta:
        copy.on_cpu().copy_(values.detach())
    return copy


def placed_like(table: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, and in the table's kind of memory. It is `values` itself if that is so already."""
    is_host = isinstance(table, HostTensor)
    if isinstance(values, HostTensor):
        if is_host and (values.device, values.dtype, values.is_contiguous()) == (table.device, dtype, True):
            return values
        values = values.on_cpu().flushed()
    return host_copy(values, table.device, dtype) if is_host else values.to(table.device, dtype).contiguous()


def as_saved(tensor: Tensor) -> Tensor:
    """For a state dict. On the CPU, so that saving it and loading it again takes none of the GPU's memory."""
    if not isinstance(tensor, HostTensor):
        return tensor
    tensor.memory.flush(for_cpu=True)
    return tensor.on_cpu()


def as_ordinary(tensor: Tensor) -> Tensor:
    return tensor.flushed() if isinstance(tensor, HostTensor) else tensor
