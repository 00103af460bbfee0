"""Hold each compiler hint to the values that it describes, whenever the interpreter runs a kernel.

A hint is a promise. A false one may do no harm under one Triton, and read out of bounds under the next.
The interpreter checks `tl.assume` itself.
"""

import numpy as np


def _runs(values, axis, length):
    """`[..., runs, length]`"""
    if values.shape[axis] % length:
        raise AssertionError(f"a hint of {length} is longer than its axis of {values.shape[axis]}")
    along = np.moveaxis(values, axis, -1)
    return along.reshape(*along.shape[:-1], -1, length)


def holds(name, values, claim, contiguity, step=1):
    """Divisibility is of the first value in each contiguous run. Pointers count in bytes, and move by `step`."""
    for axis, (number, run) in enumerate(zip(claim, contiguity, strict=True)):
        if name == "tt.divisibility":
            is_true = _runs(values, axis, run)[..., 0] % number == 0
        elif name == "tt.contiguity":
            is_true = np.diff(_runs(values, axis, number)) == step
        else:
            is_true = np.diff(_runs(values, axis, number)) == 0
        if not is_true.all():
            return False
    return True


def check_in_interpreter():
    from triton.runtime.interpreter import TensorHandle

    note = TensorHandle.set_attr

    def check_and_note(handle, name, claim):
        if name in ("tt.divisibility", "tt.contiguity", "tt.constancy") and max(claim) > 1:
            step = handle.get_element_ty().primitive_bitwidth // 8 if handle.dtype.is_ptr() else 1
            contiguity = handle.attr.get("tt.contiguity", [1] * len(claim))
            assert holds(name, handle.data, claim, contiguity, step), f"{name} = {claim} is false of {handle.data}"
        note(handle, name, claim)

    TensorHandle.set_attr = check_and_note
