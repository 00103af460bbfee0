"""What differs between releases of Triton. One that is newer than any known here is treated as the newest."""

import functools
import importlib.metadata
from typing import Any


@functools.cache
def triton_release() -> str:
    """Unlike `triton.__version__`, this tells a nightly or a vendor's build from the release of the same number."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        import triton

        return f"{triton.__version__}+other"


def default_coalescing_axis() -> int:
    """Along which Triton lays the threads of a 2-D access that is contiguous on neither axis."""
    return 0 if triton_release().startswith("3.6.") else 1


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
