"""Launch into the libcuda of `idle_cuda.c`. That needs a process of its own."""

import ctypes
import os

import meta_launches

ARGUMENTS = {
    "attention": {"size": 32, "biases": ["shared"], "masks": ["key"], "hopper": 0},
    "sparse": {"block": 64, "length": 512},
    "embedding": {"widths": [16]},
    "convolution": {"shape": (4, 32, 8), "weight": (32, 1, 2), "groups": 32},
}


def count(folder, family):
    """Of a first call and a second."""
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    launches = ctypes.c_int.in_dll(ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL), "launches")
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    counts = []
    for _ in range(2):
        launches.value = 0
        getattr(meta_launches, family)(**ARGUMENTS[family])
        counts.append(launches.value)
    return counts
