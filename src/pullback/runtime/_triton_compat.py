"""What differs between releases of Triton. One that is newer than any known here is treated as the newest."""

import functools
import importlib.metadata
import inspect
import re
import tempfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback.runtime import fences


@functools.cache
def triton_release() -> str:
    """Unlike `triton.__version__`, this tells a nightly or a vendor's build from the release of the same number."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        import triton

        return f"{triton.__version__}+other"


def _is_3_9() -> bool:
    return re.fullmatch(r"3\.9\.\d+", triton_release()) is not None


def default_coalescing_axis() -> int:
    """Along which Triton lays the threads of a 2-D access that is contiguous on neither axis."""
    return 0 if triton_release().startswith("3.6.") else 1


def misreads_thin_fragments() -> bool:
    """Whether a tile in fragment order is loaded wrongly if a thread's share is under 16 bytes. Triton 3.8 is right."""
    return triton_release().startswith(("3.6.", "3.7."))


def has_launch_hooks(knobs: Any) -> bool:
    """A profiler's. Each is a chain, unless someone has put a function or None in its place."""
    before, after = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class Launcher(NamedTuple):
    """What launches with no hook."""

    launch: Any
    settings: tuple[Any, ...]  # its arguments after the kernel's handle
    takes_tuple: bool = False  # of the rest
    encoders: Sequence[Callable[[Any], Any]] = ()  # if it takes each TMA descriptor as the arguments that these give


def launcher_of(compiled: Any) -> Launcher:
    """`compiled.run` spends a third of a launch on finding that the kernel needs no scratch memory, and encodes each
    descriptor anew. Under a known release this is the function that it then calls.
    """
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    is_known = type(run).__name__ == "CudaLauncher" and re.fullmatch(r"3\.[689]\.\d+", triton_release())
    if not is_known or run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return Launcher(run, metadata)
    from triton.backends.nvidia.driver import make_tensordesc_arg

    flags, scratch, is_3_6 = (
        (run.launch_cooperative_grid, run.launch_pdl),
        (None, None),
        triton_release().startswith("3.6."),
    )
    layouts, unused = getattr(compiled.metadata, "tensordesc_meta", None) or (), () if is_3_6 else (None,)
    launch = inspect.getclosurevars(run.launch).nonlocals["launcher"] if layouts else run.launch
    encoders = [lambda descriptor, layout=own: make_tensordesc_arg(descriptor, layout, *unused) for own in layouts]
    if is_3_6:
        return Launcher(launch, (*flags, *scratch, *metadata), False, encoders)
    return Launcher(launch, (*flags, *metadata, *scratch, run.arg_annotations, run.kernel_signature), True, encoders)


def first_of(owner: object, *names: str) -> Any:
    """Gluon renames its functions, and may leave one that raises under the old name. So list the newest first."""
    return getattr(owner, next((name for name in names if hasattr(owner, name)), names[0]))


@functools.cache
def mend_interpreter() -> None:
    """It labels a comparison with its operands' dtype. Broadcast, that is no bool, and Triton 3.9 refuses the mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_bools_as_bools(builder: Any, kind: Any, scalar: Any) -> Any:
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_bools_as_bools


@functools.cache
def fence_options() -> dict[str, str]:
    """Launch options under which Triton 3.9 leaves out the fences that it repeats; see fences.py.

    Its hook for extra passes would change the cache key of every kernel in the process. So the NVIDIA backend's own
    stage is wrapped, and acts only on kernels that carry this mark. An `ir_override` that names no stage's file
    overrides nothing, and is part of the cache key.
    """
    if not _is_3_9():
        return {}
    from triton._C.libtriton import ir
    from triton.backends.nvidia.compiler import CUDABackend

    mark = f"pullback-fences-{zlib.crc32(inspect.getsource(fences).encode()):08x}"
    make_ttgir = CUDABackend.make_ttgir

    def make_with_fewer_fences(module: Any, metadata: dict[str, Any], *rest: Any) -> Any:
        module = make_ttgir(module, metadata, *rest)
        if metadata.get("ir_override") != mark or fences.FENCE not in (text := module.str()):
            return module
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttgir") as file:
            print(fences.without_repeated_fences(text), file=file, flush=True)
            shorter = ir.parse_mlir_module(file.name, module.context)
        shorter.context = module.context
        return shorter

    CUDABackend.make_ttgir = staticmethod(make_with_fewer_fences)
    return {"ir_override": mark}


def register_scheduling() -> dict[str, bool]:
    """NVIDIA launch options under which Triton 3.9 orders instructions to save registers, as a register cap needs."""
    return {"sched4reg": True} if _is_3_9() else {}
