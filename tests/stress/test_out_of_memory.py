"""A step that runs out of memory raises, leaves its state as it was or wholly updated, and can be taken again."""

import contextlib
import gc

import pytest
import torch
from embedding_oracle import same_bits
from stress.workloads import WORKLOADS, ConvBackwardData, EmbeddingOnHost, assert_repeats, outcome
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def addresses(values):
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return {x.untyped_storage().data_ptr() for x in tensors if not x.is_meta} - {0}


class FailingAllocation(TorchDispatchMode):
    """Fails the operator of torch's that makes the n-th new tensor."""

    def __init__(self, n):
        super().__init__()
        self.left, self.depth, self.failed_inside = n, 0, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "pullback":  # a mode is off inside an operator, unless it is entered again
            self.depth += 1
            try:
                with self:
                    return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
            finally:
                self.depth -= 1
        results = operator(*args, **kwargs or {})
        if addresses(results) - addresses((args, kwargs)):
            self.left -= 1
            if self.left == -1:
                self.failed_inside = self.depth > 0
                raise torch.OutOfMemoryError(f"injected in {operator}")
        return results


@contextlib.contextmanager
def spare_memory(size):
    gc.collect()
    torch.cuda.empty_cache()
    total, reserved, ballast = torch.cuda.mem_get_info()[1], torch.cuda.memory_reserved(), []
    try:
        # A step might fit in the gaps of what is reserved, so those are filled first.
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while len(ballast) < reserved // 2**21:
                ballast.append(torch.empty(2**21, dtype=torch.int8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction(min((reserved + size) / total, 1.0))
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)


def failures(make, device, shortages):
    """Take a new workload's first step under each shortage, until one is enough. Yields those that were not."""
    twin = make(device)
    inputs, before = twin.inputs(twin.n), twin.state()
    first, after, second = outcome(twin, inputs), twin.state(), outcome(twin, inputs)
    for number, shortage in enumerate(shortages):
        workload = make(device)
        torch.manual_seed(1)
        try:
            with shortage:
                results = workload.step(*inputs)
        except torch.OutOfMemoryError:
            pass
        else:
            assert_repeats([*results, *workload.state()], first)
            return
        is_untouched = same_bits(workload.state(), before)
        assert is_untouched or same_bits(workload.state(), after), f"shortage {number} left half an update"
        assert_repeats(outcome(workload, inputs), first if is_untouched else second)
        yield shortage
    pytest.fail("no amount of memory was enough")


def check_every_allocation(make, device):
    modes = [FailingAllocation(n) for n in range(2000)]
    failed = list(failures(make, device, modes))
    assert any(mode.failed_inside for mode in failed)
    assert modes[len(failed)].left >= 0, "an error was swallowed"


@pytest.mark.stress
@pytest.mark.parametrize("make", [*WORKLOADS, EmbeddingOnHost])
def test_every_allocation_may_fail(device, make):
    check_every_allocation(make, device)


def test_every_allocation_may_fail_on_the_cpu():
    check_every_allocation(ConvBackwardData, torch.device("cpu"))


@pytest.mark.stress
@pytest.mark.gpu
@pytest.mark.parametrize("make", WORKLOADS)
def test_real_shortage(make):
    sizes = [0, *(2**20 * 1.5**power for power in range(5, 22))]  # up to 5 GiB
    assert list(failures(make, torch.device("cuda"), map(spare_memory, sizes)))
