"""Memory over 1,000 steps, and time and memory at ten times the usual size."""

import functools
import gc
import time

import pytest
import torch
from stress.draws import is_interpreted
from stress.workloads import WORKLOADS

from pullback.runtime import plan

pytestmark = pytest.mark.parametrize("make", WORKLOADS)
BLOCK = 512  # the least that a GPU's allocator gives


def live_bytes(device):
    if device.type == "cuda":
        # Autograd's thread may hold the last gradients until it starts on other work.
        empty = torch.zeros(0, device=device, requires_grad=True)
        torch.autograd.grad(empty.clone(), empty, empty)
        gc.collect()
        return torch.cuda.memory_allocated()
    gc.collect()
    plain = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided]
    return sum(max(x.nbytes, BLOCK) for x in plain if x.is_cpu)


def check_equal_steps(make, device, steps):
    workload, sizes = make(device), []
    inputs = workload.inputs(workload.n)
    for count in (2, steps):
        for _ in range(count):
            workload.step(*inputs)
        sizes.append((live_bytes(device), len(gc.get_objects())))
    (bytes_before, objects_before), (bytes_after, objects_after) = sizes
    assert bytes_after <= bytes_before
    assert objects_after - objects_before < 100
    assert all(x.isfinite().all() for x in (*workload.step(*inputs), *workload.state()))


@pytest.mark.stress
def test_1000_equal_steps(device, make):
    check_equal_steps(make, device, 5 if is_interpreted() else 1000)


@pytest.mark.stress
def test_1000_new_shapes(device, make, monkeypatch):
    """Launch plans stay within their limit and hold no tensors, and nothing else grows with each shape."""
    if is_interpreted():
        pytest.skip("the interpreter would take hours")
    monkeypatch.setattr(plan, "KEYS_KEPT", 256)  # these shapes would not reach the real limits
    if device.type == "cuda":
        from pullback.runtime import launch

        monkeypatch.setattr(launch, "_encoded", functools.lru_cache(256)(launch._encoded.__wrapped__))
    workload, sizes = make(device), []
    # Falling, so that the GPU's allocator can reuse its blocks.
    shapes = range(workload.n + 1000, workload.n, -1)
    for part in (shapes[:50], shapes[50:600], shapes[600:]):
        for n in part:
            workload.step(*workload.inputs(n))
        size = live_bytes(device)
        assert len(plan._plans) <= 256
        plan.forget_plans()  # any range of sizes may choose new kernels, and so add plans up to that limit
        gc.collect()
        sizes.append((size, len(gc.get_objects())))
    assert sizes[2][0] <= sizes[0][0] + 32 * BLOCK
    assert sizes[2][1] <= sizes[1][1] + 0.3 * (sizes[1][1] - sizes[0][1]) + 1000  # a leak would give 0.73


def milliseconds(workload, inputs):
    """The GPU's time with a cold L2. It sleeps first, so that the host has queued the step by then."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)
    torch.zeros(2**27, dtype=torch.int8, device="cuda")
    start.record()
    workload.step(*inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def peak_bytes(workload, inputs):
    """Of a step's results and scratch."""
    before = live_bytes(workload.device)
    torch.cuda.reset_peak_memory_stats()
    results = workload.step(*inputs)
    peak = torch.cuda.max_memory_allocated() - before
    assert all(x.isfinite().all() for x in results)
    return peak


@pytest.mark.stress
@pytest.mark.gpu
def test_ten_times_the_size(make):
    """Ten times the work takes at most 15 times as long, and 11 times the memory."""
    workload = make(torch.device("cuda"))
    both = [workload.inputs(workload.n * times) for times in (1, 10)]
    for inputs in both:
        workload.step(*inputs)
    peaks = [peak_bytes(workload, inputs) for inputs in both]
    usual, large = (min(milliseconds(workload, inputs) for _ in range(7)) for inputs in both)
    deadline = time.monotonic() + 20
    while large > 15 * usual and time.monotonic() < deadline:  # other workers on the GPU can only add time
        large = min(large, milliseconds(workload, both[1]))
    print(f"{make.__name__}: {usual:.3f} to {large:.3f} ms, {peaks[0] / 2**20:.0f} to {peaks[1] / 2**20:.0f} MiB")
    assert peaks[1] <= 11 * peaks[0]
    assert large <= 15 * usual
