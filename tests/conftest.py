"""The `device` fixture runs a test on every path that this machine has: PyTorch operators, and the kernels.

With a GPU the kernels run on it. Without one they run in Triton's interpreter.
"""

import dataclasses
import functools
import importlib
import math
import os
import pkgutil
import re
import zlib
from types import SimpleNamespace

import hints
import plan_modes
import pytest
import torch
from compile_only import stand_in_driver
from hypothesis import HealthCheck, Phase, settings

import pullback
from pullback.coords import _autograd as coords_autograd
from pullback.ops.attention import ops as attention_ops
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.ops.causal_conv import ops as causal_ops
from pullback.ops.conv import ops as conv_ops
from pullback.ops.embedding import ops as embedding_ops
from pullback.ops.sparse import ops as sparse_ops
from pullback.runtime.device import INTERPRETER, current_gpu, has_triton

HAS_GPU = torch.cuda.is_available()
KERNEL_PATH = pytest.param("gpu", marks=pytest.mark.gpu) if HAS_GPU else "interpreter"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
if HAS_GPU:
    # Each step of shrinking a failure would compile kernels of its own.
    settings.register_profile("seeded", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")
os.environ["PULLBACK_TRUST_TRITON"] = "1"  # these tests are what earns a Triton that trust
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions would be held to TF32's error


def _speed_up_interpreter():
    """Skip work of the interpreter's that changes no result."""
    from triton.runtime import interpreter

    call = interpreter.InterpretedFunction.__call__

    def call_directly(function, *args, **kwargs):
        """It patches all of triton.language again at every call of a helper, though the launch has done so."""
        if function.fn.__module__.startswith("pullback."):
            return function.rewrite()(*args, **kwargs)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_directly
    # It checks integer arithmetic for overflow, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of all dtypes to look up one. Those of tensors and pointers cannot be hashed.
    look_up = interpreter._get_np_dtype
    cached = functools.cache(look_up)
    interpreter._get_np_dtype = lambda kind: (cached if type(kind) is interpreter.tl.dtype else look_up)(kind)


if not HAS_GPU and has_triton():
    # A kernel is bound to the interpreter when it is defined, and pullback picks its path at each call.
    os.environ["TRITON_INTERPRET"] = "1"
    for package in (pullback.coords, pullback.ops):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    _speed_up_interpreter()
    hints.check_in_interpreter()
os.environ.pop("TRITON_INTERPRET", None)


def pytest_addoption(parser):
    parser.addoption("--sm90", action="store_true", help="send even small attention calls to the sm90 backend")
    parser.addoption("--plans", choices=plan_modes.MODES, help="by default each test gets one of these, by its name")
    parser.addoption(
        "--sanitizer", action="store_true", help="compile the sm90 kernel for compute-sanitizer before 2026.1"
    )


def pytest_configure(config):
    if config.getoption("sanitizer"):
        _keep_registers_fixed()


def _keep_registers_fixed():
    """Instrumented warps that trade registers hang or fault. Without that they spill, and synchronise just the same."""
    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *arguments: re.sub(r"setmaxnreg\.[^;]*;", "", make_ptx(*arguments))
    knobs.cache.dir = os.path.join(knobs.cache.dir, "fixed-registers")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("sm90") and item.get_closest_marker("gpu") and "sm90_launches" not in item.fixturenames:
            item.fixturenames.append("prefer_sm90")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def _enter(path, monkeypatch):
    if path == "interpreter":
        if not has_triton():
            pytest.skip("needs Triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cuda" if path == "gpu" else "cpu")


@pytest.fixture(params=["pytorch", KERNEL_PATH])
def device(request, monkeypatch):
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[KERNEL_PATH])
def kernel_device(request, monkeypatch):
    return _enter(request.param, monkeypatch)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """`pretend_gpu("sm_90")` makes that the current GPU, with an H100's SMs, for `explain` on meta tensors."""
    runtime = pytest.importorskip("triton.runtime")
    return lambda target: monkeypatch.setattr(runtime, "driver", SimpleNamespace(active=stand_in_driver(target, 132)))


def _interpret_sm90(monkeypatch):
    import gluon_interpreter

    from pullback.ops.attention.common import params

    _enter("interpreter", monkeypatch)
    gluon_interpreter.bind()
    hopper = dataclasses.replace(INTERPRETER, backend="cuda", architecture=90)
    monkeypatch.setattr("pullback.ops.attention.sm90.backend.current_gpu", lambda: hopper)
    monkeypatch.setattr(params, "long_length", lambda gpu, length=params.long_length: length(hopper))


@pytest.fixture
def sm90_launches(monkeypatch):
    pytest.importorskip("triton")
    from pullback.ops.attention.sm90 import launch

    if not HAS_GPU:
        _interpret_sm90(monkeypatch)
    elif not current_gpu().is_hopper:
        pytest.skip("needs a Hopper GPU")
    launches, launch_pass = [], launch.launch_pass
    monkeypatch.setattr(launch, "launch_pass", lambda name, *rest: (launches.append(name), launch_pass(name, *rest)))
    return launches


@pytest.fixture
def on_sm90(sm90_launches):
    """Every call goes to the sm90 backend, however small, or raises. Returns its launches."""
    with DISPATCHER.override("sm90"):
        yield sm90_launches


@pytest.fixture
def prefer_sm90(sm90_launches):
    """The same, but a call that it does not support goes to the next backend."""
    with DISPATCHER.override("sm90", strict=False):
        yield sm90_launches


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The caches on disk would not notice a change to an operator's fake.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def without_cudnn():
    """Some of its algorithms for the passes that torch supplies are less exact than the tolerance."""
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def plan_mode(request, monkeypatch):
    by_name = plan_modes.MODES[zlib.crc32(request.node.name.encode()) % len(plan_modes.MODES)]
    is_real = request.node.get_closest_marker("real_plans")
    plan_modes.enter("first-call" if is_real else request.config.getoption("plans") or by_name, monkeypatch)


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Results start as NaN, so that an element which no kernel writes fails its test."""

    def poisoned(allocate):
        def allocate_and_fill(*arguments):
            results = allocate(*arguments)
            for field in [results] if isinstance(results, torch.Tensor) else results:
                for tensor in field if isinstance(field, list) else [field]:
                    if type(tensor) is torch.Tensor:
                        tensor.fill_(math.nan if tensor.is_floating_point() else 77)
            return results

        return allocate_and_fill

    torch.manual_seed(0)
    monkeypatch.setattr(attention_ops, "empty_outputs", poisoned(attention_ops.empty_outputs))
    monkeypatch.setattr(attention_ops, "empty_gradients", poisoned(attention_ops.empty_gradients))
    for module, name in (
        (embedding_ops, "empty_output"),
        (embedding_ops, "empty_weights_gradient"),
        (causal_ops, "empty_like_sequence"),
        (causal_ops, "empty_gradients"),
        (conv_ops, "empty_result"),
        (conv_ops, "empty_folded"),
        (coords_autograd, "_empty"),
        (sparse_ops, "empty_like_compressed"),
        (sparse_ops, "empty_product"),
    ):
        monkeypatch.setattr(module, name, poisoned(getattr(module, name)))
