"""The one way into Triton: every kernel is compiled, and first launched, from here."""

from typing import Any

from pullback.runtime._triton_compat import fence_options, mend_interpreter
from pullback.runtime.device import current_gpu, interpreting


def launch(kernel: Any, programs: int, *arguments: object, warmup: bool = False, **options: object) -> Any:
    """Returns the compiled kernel, or None from the interpreter. With `warmup`, it compiles and does not launch."""
    if interpreting():
        mend_interpreter()
    elif current_gpu().is_hopper:
        options |= fence_options()
    # Triton 3.10 stops fusing multiplications with additions unless it is asked to.
    return kernel.run(*arguments, grid=(programs, 1, 1), warmup=warmup, enable_fp_fusion=True, **options)
