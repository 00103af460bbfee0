"""What differs between the releases of torch that pullback supports, and what only its private names can do."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _foreach_utils, _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

Wrapper = TypeVar("Wrapper", bound=Tensor)
Function = TypeVar("Function", bound=Callable[..., Any])

if hasattr(torch.compiler, "_is_exporting_flag"):

    def is_exporting() -> bool:
        """torch 2.11's own says so under torch.compile too."""
        return bool(getattr(torch.compiler, "_is_exporting_flag"))  # noqa: B009

else:
    is_exporting = torch.compiler.is_exporting


_DDP_WRITES_BUFFERS = torch.__version__.startswith("2.11.")

_C: Any = torch._C
_compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback

# A build for CPUs has neither. Their public forms take microseconds.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
enabling_modes = _C._EnableTorchFunction  # they are off within `__torch_dispatch__`
without_top_mode = torch.overrides._pop_mode_temporarily
below_autograd = _C._AutoDispatchBelowAutograd
DispatchMode = TorchDispatchMode
ConvNd = torch.nn.modules.conv._ConvNd
ConvTransposeNd = torch.nn.modules.conv._ConvTransposeNd
tree_map_only = _pytree.tree_map_only
# Under which names torch.compile and activation checkpointing hold the module that they wrap.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
REPLICATE = "_replicate_for_data_parallel"
without_subclass_hooks = _C.DisableTorchFunctionSubclass
without_subclass_dispatch = _C._DisableTorchDispatch
are_aliases = _C._is_alias_of


_PLAIN_CONVOLUTIONS: dict[Any, int] = {
    (kind.forward, kind._conv_forward): rank
    for rank, kind in enumerate((torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d), 1)
    if kind.forward.__code__.co_filename == kind._conv_forward.__code__.co_filename == torch.nn.modules.conv.__file__
}


def rank_of_plain_convolution(module: Any) -> int | None:
    """None unless its forward is torch's own, and pads with zeros."""
    methods = type(module).forward, getattr(module._conv_forward, "__func__", None)
    return _PLAIN_CONVOLUTIONS.get(methods) if module.padding_mode == "zeros" else None


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def fake_tensor_mode() -> FakeTensorMode:
    mode: FakeTensorMode = FakeTensorMode(allow_non_fake_inputs=True)
    return mode


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: Tensor) -> int:
    """How often it and its views have been written in place."""
    return tensor._version


def writes_by_ddp() -> int:
    """How far DDP's broadcast before the running forward moved each buffer's version. Since torch 2.12 it does not."""
    wrapper = active_ddp() if _DDP_WRITES_BUFFERS else None
    return int(wrapper is not None and wrapper.will_sync_module_buffers())


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def bsr_operators() -> Any:
    """torch's Triton kernels for BSR tensors."""
    from torch.sparse import _triton_ops

    return _triton_ops


def is_view_operator(operator: Any) -> bool:
    return bool(operator.is_view)


def arguments_of(operator: Any) -> list[Any]:
    return list(operator._schema.arguments)


def has_derivative_transform() -> bool:
    """Of `torch.func`, or forward mode."""
    return forward_ad._current_level >= 0 or bool(torch._C._are_functorch_transforms_active())


def is_compiler_active() -> bool:
    """Also in a frame that `torch.compile` has skipped, whose callees it would still compile."""
    return torch.compiler.is_compiling() or _compiler_callback() is not None


def is_transformed() -> bool:
    return has_derivative_transform() or _C._is_tracing() or _compiler_callback() is not None


def has_modes() -> bool:
    return bool(_C._len_torch_function_stack() or _C._len_torch_dispatch_stack())


def has_only_default_device_mode() -> bool:
    is_alone = _C._len_torch_function_stack() == 1 and not _C._len_torch_dispatch_stack()
    return is_alone and type(_C._get_function_stack_at(0)) is DeviceContext


def without_mode_of(kind: type) -> Any:
    """Suspends the innermost function mode, if it is of that kind."""
    depth = _C._len_torch_function_stack()
    is_innermost = depth and isinstance(_C._get_function_stack_at(depth - 1), kind)
    return without_top_mode() if is_innermost else contextlib.nullcontext()


def is_watched() -> bool:
    """By TorchScript's tracer, or by a dispatch mode other than selective activation checkpointing's."""
    if not (depth := _C._len_torch_dispatch_stack()):
        return bool(_C._is_tracing())
    return any(type(_C._get_dispatch_stack_at(place)).__module__ != "torch.utils.checkpoint" for place in range(depth))


def despite_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Within a checkpoint, Dynamo refuses even those that undo themselves, as a mode's do."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = _C._is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Also within an operator."""
    excludes, keys = _C._SetExcludeDispatchKeyGuard, torch.DispatchKey
    is_off = torch.is_inference_mode_enabled()
    with excludes(keys.AutogradFunctionality, is_off), excludes(keys.ADInplaceOrView, False):
        yield


def settings() -> Hashable:
    """All of torch's that our choices depend on. The public ways to read TF32's take microseconds."""
    autocast = _C._is_any_autocast_enabled() and (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )
    tf32 = _C._get_fp32_precision_getter("cuda", "matmul"), _C._get_fp32_precision_getter("cuda", "conv")
    return torch.is_grad_enabled(), autocast, tf32, _C._get_deterministic_algorithms()


def allocator_for(device: torch.device) -> Callable[..., Tensor]:
    """`torch.empty_strided(sizes, strides, dtype)` on the current device of that type, as Inductor's code calls it."""
    allocate: Callable[..., Tensor] = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")
    return allocate


def guard_on(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether as many distinct tensors are like these in all but their memory. It is Dynamo's, in C++."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the Python that prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply


def all_gather_single(gathered: Tensor, own: Tensor, group: "dist.ProcessGroup") -> None:
    """torch 2.11 has only the older name, which later releases deprecate."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(gathered, own, group)


def in_compiled_autograd() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False))


def after_backward(callback: Callable[[], None]) -> None:
    """Once the running backward has ended, and DDP's own callbacks with it. If that backward fails, never."""
    if backward_number() < 0:
        callback()
        return
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def compiled_only_inline(hook: Function) -> Function:
    """For a `__torch_function__`. Under a frame that it has given up, Dynamo would compile the hook by itself.

    It has no guard on which of `Tensor`'s methods the hook was given, so `cos` would then run the graph of `sin`.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    return hook


def backward_number() -> int:
    return torch._C._current_graph_task_id()


def accumulator_of(leaf: Tensor) -> Any:
    """The node that adds to `leaf.grad`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):  # within an operator
        return torch.autograd.graph.get_gradient_edge(leaf).node


def will_accumulate(accumulator: Any) -> bool:
    """Whether the running backward adds to a leaf's `grad`, as `torch.autograd.grad` and `inputs=` may not."""
    try:
        return backward_number() < 0 or bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:  # its way of saying that torch.autograd.grad asks for this leaf
        return False


_hooks_before, _hooks_after = map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks"))


def gradient_hooks(leaves: Sequence[Tensor]) -> Iterator[Any]:
    """It runs no Python for each leaf."""
    registries = filter(None, itertools.chain(map(_hooks_before, leaves), map(_hooks_after, leaves)))
    return itertools.chain.from_iterable(map(dict.values, registries))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def takes_uneven_inputs(ddp: Any) -> bool:
    """Under `join`, DDP alone answers for the ranks that have run out."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether nothing else can write to its memory. A storage that cannot be resized is NumPy's, or a graph's."""
    storage = tensor.untyped_storage()
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage`


def wrapper_of(kind: type[Wrapper], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Wrapper:
    """A tensor with no memory, whose class serves its operators."""
    wrapper: Wrapper = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    return wrapper


def alias_as(kind: type[Wrapper], tensor: Tensor) -> Wrapper:
    """Detached, and without asking the class that it has."""
    with without_subclass_dispatch():
        alias: Wrapper = Tensor._make_subclass(kind, tensor)
    return alias


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Or one such gradient has `clip_grad_norm_` take all the others one by one."""
    _foreach_utils._foreach_supported_types.append(kind)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return bool(module.__dict__.get("_is_fsdp_managed_module", False))


def reduced_parameters(ddp: "torch.nn.parallel.DistributedDataParallel") -> list[Tensor]:
    return list(ddp._module_parameters)


def local_part(tensor: Any) -> Tensor:
    """Of a DTensor, the very tensor that it holds."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def set_local_part(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


set_grad_enabled = torch._C._set_grad_enabled  # the public one makes an object, in several microseconds


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values, which only the dispatcher puts right."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def is_step_observed(optimizer: torch.optim.Optimizer, ignored: set[Any]) -> bool:
    """By a profiler, or by a step hook that is not `ignored`."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or not ignored.issuperset(module._global_optimizer_pre_hooks.values())
        or not ignored.issuperset(module._global_optimizer_post_hooks.values())
        or torch.autograd.profiler._is_profiler_enabled
        or torch._C._autograd._profiler_enabled()
    )


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def mesh_without_group(device_type: str, ranks: Tensor) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(device_type, ranks, _init_backend=False)


def flatten_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its leaves under their dotted paths, as torch.distributed.checkpoint stores them."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state)[0]


def unflatten_state(values: dict[str, Any], paths: dict[str, Any]) -> dict[str, Any]:
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(values, paths)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def is_exporting_onnx() -> bool:
    """With either exporter. `torch.onnx.is_in_onnx_export` imports both, and Dynamo takes it for False."""
    if is_exporting():
        return bool(getattr(sys.modules.get("torch.onnx._internal.exporter._flags"), "_is_onnx_exporting", False))
    return not torch.compiler.is_compiling() and _C._is_tracing() and torch.onnx.is_in_onnx_export()


def jagged_axis(nested: Any) -> int:
    return int(nested._ragged_idx)


def cached_lengths(nested: Any) -> tuple[int | None, int | None]:
    """Of a jagged tensor's shortest and longest sequence."""
    return nested._maybe_min_seqlen, nested._maybe_max_seqlen


def longest_length(nested: Any) -> int:
    """Unless it is cached, this waits for the GPU, and caches it."""
    length: int = nested._get_max_seqlen()
    return length


def is_asked_for(accumulator: Any) -> bool:
    """Whether the running backward computes a leaf's gradient, for its `grad` or for `torch.autograd.grad`."""
    try:
        return bool(_C._will_engine_execute_node(accumulator))
    except RuntimeError:  # see `will_accumulate`
        return True


def active_flop_registries() -> list[dict[Any, Callable[..., Any]]]:
    """The formulas of each `FlopCounterMode` that is running, by operator packet."""
    modes = [_C._get_dispatch_stack_at(place) for place in range(_C._len_torch_dispatch_stack())]
    return [mode.counter.flop_registry for mode in modes if type(mode).__name__ == "_FlopCounterMode"]


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without a wait. An exported program goes without it, because ONNX has no such operator."""
    if not is_exporting():
        torch._assert_async(condition, message)


def assert_when_exported(number: int, end: int, message: str) -> None:
    """That it is in `range(end)`, when the program runs. Comparing the symbols themselves would add a guard."""
    if is_exporting() and not is_exporting_onnx():
        value = torch.scalar_tensor(number, dtype=torch.int64, device="cpu")
        torch._assert_async((value >= 0) & (value < end), message)
