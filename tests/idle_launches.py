"""Launch into the libcuda of `idle_cuda.c`. That needs a process of its own."""

import ctypes
import os
import sys

import meta_launches
from logged_launches import cpu_tensors_on_the_gpu


def start(folder):
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    global launches
    launches = ctypes.c_int.in_dll(ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL), "launches")
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)


def _launches_of(step):
    launches.value = 0
    step()
    return launches.value


def count_embeddings():
    return [_launches_of(lambda: meta_launches.embedding(widths=[16])) for _ in range(2)]


def count(make):
    """The launches of a first step and of a warm one, and the calls of pullback's Python functions in a warm one."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "pullback").startswith("pullback"):
            calls.append(frame.f_code.co_name)

    with cpu_tensors_on_the_gpu():
        step = make()
        counts = [_launches_of(step) for _ in range(8)]
        sys.setprofile(note)
        step()
        sys.setprofile(None)
    return counts[0], counts[-1], calls


def hooked_names(make):
    """What a profiler's hook sees of a warm step: while it is installed, and afterwards."""
    from triton import knobs

    names = []

    def hook(metadata):
        names.append(metadata.get()["name"])

    with cpu_tensors_on_the_gpu():
        (step := make())()
        knobs.runtime.launch_enter_hook.add(hook)
        step(), step()
        knobs.runtime.launch_enter_hook.remove(hook)
        step()
    return names
