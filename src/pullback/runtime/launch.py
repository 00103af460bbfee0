"""The one way into Triton. A plan's launch goes straight to the compiled kernel, with integers for pointers."""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pullback.runtime._triton_compat import fence_options, has_launch_hooks, launcher_of, mend_interpreter
from pullback.runtime.device import current_gpu, interpreting
from pullback.runtime.listing import Statement
from pullback.runtime.recorder import Recorder, this_thread
from pullback.runtime.symbols import Symbol, pinned, value_of
from pullback.runtime.trees import leaves, mapped

MAX_PROGRAMS = 2**31 - 1
DESCRIPTORS_KEPT = 8192

_checked: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Descriptor(NamedTuple):
    """For TMA in a Gluon kernel."""

    base: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    block: Sequence[int]
    layout: Any

    def built(self) -> Any:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        return TensorDescriptor(*self)


def launch(
    kernel: Any, programs: int, *arguments: Any, check: Callable[[Any], None] | None = None, **options: Any
) -> None:
    """Every argument of the kernel is given by position. `check` sees the compiled kernel before it first runs."""
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"the tensors' shapes need {programs} tiles in one launch, but a GPU takes at most {MAX_PROGRAMS}. "
            "Split the batch over several calls"
        )
    if (recorder := this_thread.recorder) is None:
        _run(kernel, programs, arguments, check, options)
        return
    with recorder.paused():
        values = arguments
        if recorder.listing.algebra.has_roots:
            arguments, options = mapped(_with_constants_pinned, arguments), mapped(pinned, options)
            values = mapped(value_of, arguments)
        compiled = _run(kernel, value_of(programs), values, check, options)
        if compiled is None:
            recorder.listing.guards.append(f"{recorder.source(interpreting)}()")
            recorder.write_call(_run, (kernel, programs, arguments, None, options), {}, None)
        else:
            _write_launch(recorder, kernel, compiled, programs, arguments)


def _run(
    kernel: Any, programs: int, arguments: Sequence[Any], check: Callable[[Any], None] | None, options: dict[str, Any]
) -> Any:
    """Returns the compiled kernel, or None from the interpreter."""
    if interpreting():
        mend_interpreter()
    elif current_gpu().is_hopper:
        options = options | fence_options()
    arguments = [own.built() if type(own) is Descriptor else own for own in arguments]
    # Triton 3.10 stops fusing multiplications with additions unless it is asked to.
    run = functools.partial(kernel.run, *arguments, grid=(programs, 1, 1), enable_fp_fusion=True, **options)
    if check is not None and (compiled := run(warmup=True)) not in _checked:
        check(compiled)
        _checked.add(compiled)
    return run(warmup=False)


def _with_constants_pinned(value: Any) -> Any:
    is_symbolic = isinstance(value, tl.constexpr) and any(isinstance(own, Symbol) for own in leaves(value.value))
    return tl.constexpr(mapped(pinned, value.value)) if is_symbolic else value


def class_of(number: Any) -> tuple[bool, ...]:
    """Triton compiles for an integer's width; and unless told not to, for whether it is 1 or a multiple of 16."""
    return -(2**31) <= number < 2**31, number == 1, number % 16 == 0


def _write_launch(recorder: Recorder, kernel: Any, compiled: Any, programs: int, arguments: Sequence[Any]) -> None:
    is_hooked = has_launch_hooks(knobs := triton.knobs.runtime)
    launcher = None if is_hooked else launcher_of(compiled)
    encoders = iter(launcher.encoders if launcher else ())

    def source(value: Any, is_specialised: bool = True) -> str:
        if type(value) is Descriptor:
            recorder.shape_of(value.base)
            built = mapped(value_of, value._replace(block=mapped(pinned, value.block))).built()
            fields = {name: own for name, own in vars(built).items() if name not in Descriptor._fields[:3]}
            make = functools.partial(_descriptor, type(built), fields)
            base, sizes, strides = map(recorder.source, (value.base, tuple(value.shape), tuple(value.strides)))
            if (encode := next(encoders, None)) is None:
                return f"{recorder.listing.constant(make, 'descriptor')}({base}, {sizes}, {strides})"
            encoded = recorder.listing.constant(functools.partial(_encoded, encode, make), "descriptor")
            return f"*{encoded}({base}.data_ptr(), {sizes}, {strides})"
        if isinstance(value, Tensor):
            shape = recorder.shape_of(value)
            if shape is not None and current_gpu().backend == "hip":  # small tensors get 32-bit offsets there
                class_of(shape.extent * value.itemsize)
            return f"{recorder.source(value)}.data_ptr()"
        if isinstance(value, tuple) and any(issubclass(own, (Tensor, Symbol)) for own in set(map(type, leaves(value)))):
            return f"({''.join(f'{source(item)}, ' for item in value)})"
        if isinstance(value, (tuple, tl.constexpr)):
            return recorder.listing.constant(value)
        if isinstance(value, Symbol) and type(value.value) is int:  # asking leaves the guards
            class_of(value) if is_specialised else bool(-(2**31) <= value < 2**31)  # type: ignore[operator]
        return recorder.source(value)

    words = [
        recorder.source(mapped(pinned, value)) if own.is_constexpr else source(value, not own.do_not_specialize)
        for own, value in zip(kernel.params, arguments, strict=True)
    ]
    listing, driver, grid = recorder.listing, triton.runtime.driver.active, f"{recorder.source(programs)}, 1, 1"
    hooks = f"{recorder.source(has_launch_hooks)}({recorder.source(knobs)}) is {is_hooked}"
    if hooks not in listing.guards:
        listing.guards.append(hooks)
        stream = listing.constant(driver.get_current_stream, "current_stream")
        listing.body.append(Statement(f"stream = {stream}({driver.get_current_device()})"))
    owner = listing.constant(compiled, compiled.name)  # it unloads its code when it goes
    if launcher is None:
        text = f"{owner}[{grid}]({', '.join(words)})"
    else:
        handles = ", ".join([str(compiled.function), *map(listing.constant, launcher.settings)])
        given = f"({', '.join(words)}, )" if launcher.takes_tuple else ", ".join(words)
        text = f"{listing.constant(launcher.launch, compiled.name)}({grid}, stream, {handles}, {given})"
    listing.body.append(Statement(text))


@functools.lru_cache(maxsize=DESCRIPTORS_KEPT)
def _encoded(encode: Callable[[Any], Any], make: Callable[..., Any], address: int, shape: Any, strides: Any) -> Any:
    """torch's allocator gives each step of a loop much the same addresses."""
    return encode(make(SimpleNamespace(data_ptr=lambda: address), shape, strides))


def _descriptor(kind: type, fields: dict[str, Any], base: Tensor, shape: Any, strides: Any) -> Any:
    """Without the checks of its constructor, which the first call passed."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__.update(fields, base=base, shape=shape, strides=strides)
    return descriptor
