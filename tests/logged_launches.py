"""Triton's own dispatch with nothing compiled, for an H100 of few SMs. That needs a process of its own.

So thousands of calls can show that a plan launches the very kernels, with the very arguments, that Triton would.
"""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import call_sequences
import torch

from pullback.runtime import dispatch, ops, plan, recorder

CPU = torch.device("cpu")
log, buffers, now = [], [], SimpleNamespace(stream=0)


@contextlib.contextmanager
def cpu_tensors_on_the_gpu():
    with (
        mock.patch.object(dispatch, "interpreting", lambda: True),
        mock.patch.object(plan, "interpreting", lambda: True),
    ):
        yield


def _plain(value):
    if hasattr(value, "block_shape"):
        return _plain((value.base, value.shape, value.strides, value.block_shape, repr(value.layout), value.padding))
    if isinstance(value, (tuple, list)):
        return [_plain(own) for own in value]
    value = value.data_ptr() if isinstance(value, torch.Tensor) else value
    if type(value) is not int or not 2**40 < value < 2**48:
        return repr(value)
    for number, own in enumerate(buffers):
        if 0 <= (offset := value - own.untyped_storage().data_ptr()) < own.untyped_storage().nbytes():
            return f"buffer {number} + {offset}"
    return f"a result of torch's + {value % 16}"


class _Compiled:
    numbers = itertools.count()
    packed_metadata = ()

    def __init__(self, source, **_):
        self.name, self.function, self.asm = source.fn.__name__, next(self.numbers), {"ptx": ""}
        self.run = lambda *arguments: log.append((self.name, *arguments[:5], _plain(arguments[9:])))

    def launch_metadata(self, *_):
        return None


def _allocator(device):
    def allocate(sizes, strides, dtype):
        log.append(("empty", sizes, strides, dtype))
        buffers.append(torch.empty_strided(sizes, strides, dtype=dtype))
        return buffers[-1]

    return allocate


def _set_up(backend):
    import triton
    from triton.backends.compiler import GPUTarget

    from pullback.ops.attention.sm90 import launch

    properties = {"max_shared_mem": 232448, "multiprocessor_count": 4}
    driver = SimpleNamespace(
        get_current_device=lambda: int(backend == "hip"),
        get_current_stream=lambda device: now.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32) if backend == "cuda" else GPUTarget("hip", "gfx942", 64),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    triton.compiler.compile, recorder.allocator_for, launch.refuse_hazards = _Compiled, _allocator, lambda _: None
    plan.forget_plans()
    torch.set_num_threads(1)
    torch.utils.deterministic.fill_uninitialized_memory = False


def _outcome(inputs, step):
    log.clear()
    buffers[:] = inputs
    results = step()
    forms = results if isinstance(results, str) else [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in results]
    return forms, list(log)


def compare(family, seeds, count, lengths, backend="cuda", bounds_on_gpu=False, **narrowed):
    """Returns how many calls launched, how many plans they recorded, and the kernels' names."""
    _set_up(backend)
    launched, recorded, names = 0, 0, set()
    is_on_host = mock.patch("pullback.ops.attention.common.late_checks.is_on_host", lambda _: not bounds_on_gpu)
    with cpu_tensors_on_the_gpu(), is_on_host, mock.patch.object(plan, "_record", wraps=plan._record) as record:
        for seed in seeds:
            for facts in call_sequences.sequence(family, seed, count, lengths, **narrowed):
                inputs, step = call_sequences.prepared(family, facts, CPU, is_filled=False)
                now.stream += 1
                record.reset_mock()
                warm = _outcome(inputs, step)
                recorded += record.call_count > 0
                with mock.patch.object(plan, "_plans", {}):
                    cold = _outcome(inputs, step)
                assert warm == cold, (facts, *_first_difference(warm, cold))
                kernels = {own[0] for own in warm[1]} - {"empty"}
                launched, names = launched + bool(kernels), names | kernels
    return launched, recorded, names


def count_recordings(make, rounds):
    """Of each round of steps, with how many times each went through an operator."""
    _set_up("cuda")
    with cpu_tensors_on_the_gpu(), mock.patch.object(plan, "_record", wraps=plan._record) as record:
        counts, step = [], make()
        for steps in rounds:
            record.reset_mock()
            with mock.patch.object(ops, "run_planned", wraps=plan.run_planned) as in_operator:
                for _ in range(steps):
                    log.clear(), buffers.clear(), step()
            assert log
            counts.append((record.call_count, in_operator.call_count))
    return counts


def _first_difference(warm, cold):
    pairs = itertools.zip_longest([warm[0], *warm[1]], [cold[0], *cold[1]])
    return next(pair for pair in pairs if pair[0] != pair[1])
