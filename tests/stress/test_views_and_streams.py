"""Every workload on misaligned views, and on a side stream."""

import pytest
import torch
from oracle import assert_accurate
from stress.draws import fenced
from stress.workloads import WORKLOADS, assert_repeats, outcome

pytestmark = pytest.mark.parametrize("make", WORKLOADS)


def misaligned(x):
    if not torch.is_tensor(x):
        return x
    view = fenced(x, sorted(range(x.ndim), key=x.stride, reverse=True), offset=1)
    assert view.data_ptr() % 16
    return view


def check_misaligned_views(make, device):
    """Aligned tensors go first, for their launches must not be replayed. They stand in for plain PyTorch."""
    results = []
    for dtype, place in ((torch.float16, lambda x: x), (torch.float16, misaligned), (torch.float64, lambda x: x)):
        workload = make(device, dtype)
        inputs = workload.inputs(workload.sized(workload.small, workload.usual // 8))
        results.append(outcome(workload, map(place, inputs)))
    for number, (aligned, ours, exact) in enumerate(zip(*results, strict=True)):
        if ours.is_floating_point():
            assert_accurate(f"result {number}", ours, aligned, exact)
        else:
            assert torch.equal(ours, exact)


@pytest.mark.stress
def test_misaligned_views(device, make):
    check_misaligned_views(make, device)


def test_misaligned_views_on_the_cpu(make):
    check_misaligned_views(make, torch.device("cpu"))


@pytest.mark.stress
@pytest.mark.gpu
def test_side_stream(make):
    """The inputs are zeros until the stream has slept, so a launch on any other stream reads those."""
    workload, twin = (make(torch.device("cuda")) for _ in range(2))
    inputs = workload.inputs(workload.n)
    outcome(workload, inputs), outcome(twin, inputs)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        expected = outcome(twin, inputs)
        late = [torch.zeros_like(x) if torch.is_tensor(x) else x for x in inputs]
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(500_000_000)
                for target, x in zip(late, inputs, strict=True):
                    if torch.is_tensor(x):
                        target.copy_(x)
                results = outcome(workload, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        assert_repeats(results, expected)
