"""The benchmark's two clocks, with the GPU and the time faked."""

import contextlib
import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.backends import cudnn

import pullback
from pullback.bench import report, run, timing
from pullback.bench.case import Case, Contender
from pullback.bench.workloads import FULL

CUDA = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    """Its `log` lists what happened. A call costs the host its `ms`, and the GPU a quarter of that."""
    state = SimpleNamespace(log=[], now=0.0, events=[])

    def event(device, nanoseconds):
        kind = getattr(torch.autograd.DeviceType, device)
        return mock.Mock(device_type=lambda: kind, duration_ns=lambda: nanoseconds, is_user_annotation=lambda: False)

    def call(name, ms):
        state.log.append(name)
        state.now += ms / 1e3
        state.events += [event("CUDA", ms * 1e6 / 4), event("CPU", ms * 1e6)]
        return []

    @contextlib.contextmanager
    def profile(**options):
        state.log.append("profile")
        state.events.clear()
        yield SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: state.events))

    state.call = call
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(torch.autograd.profiler, "profile", profile)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: state.log.append("wait"))
    for name, value in (("reset_peak_memory_stats", None), ("memory_allocated", 0), ("max_memory_allocated", 2**21)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr("gc.collect", lambda: None)
    return state


def measured(gpu, *contenders, **options):
    @contextlib.contextmanager
    def turn():
        gpu.log.append("turn")
        yield
        gpu.log.append("end of turn")

    workload = SimpleNamespace(name="fake", profiled=True, prepare=lambda device: Case(contenders, **options))
    return run._run(workload, CUDA, True, False, SimpleNamespace(wait=lambda: gpu.log.append("all compiled")), turn())


def contender(gpu, name, ms, **options):
    """`ms` gives each step's cost."""
    return Contender(name, None, lambda: gpu.call(name, ms()), lambda: gpu.log.append("check"), name != "A", **options)


def test_contenders_alternate_and_keep_their_best_rounds(gpu):
    def slow_but_for_one_round():
        return 20 if 10 <= gpu.log.count("A") < 18 or "profile" in gpu.log else 30

    result = measured(gpu, contender(gpu, "A", slow_but_for_one_round), contender(gpu, "B", lambda: 80), calls=2)
    assert result.ours.step_ms == pytest.approx({"python": 10, "gpu": 2.5})
    assert result.speedups == pytest.approx({"python": 4, "gpu": 4})
    assert result.ours.peak_mib == 2
    before_the_profiler = "".join(own[0] for own in gpu.log[: gpu.log.index("profile")])
    assert "wAAAAAAAAwwBBBBBBBBw" * 5 in before_the_profiler


@pytest.mark.parametrize(
    ("compiles", "start"),
    [(False, ["check", "all compiled", "turn"]), (True, ["compile", "all compiled", "turn", "check"])],
)
def test_nothing_is_timed_until_all_have_compiled(gpu, compiles, start):
    def compile():
        gpu.log.append("compile")
        raise torch.OutOfMemoryError

    options = {"compile": compile if compiles else None}
    assert measured(gpu, contender(gpu, "A", lambda: 1), **options).ours.failure is None
    assert (gpu.log[: len(start)], gpu.log[-1]) == (start, "end of turn")


@pytest.mark.parametrize("name", ["resnet-3x3-56-last", "layer-conformer"])
def test_cudnn_sees_no_convolution_before_its_turn(name, monkeypatch):
    enabled = []
    for owner, function in ((pullback, "conv_backward_data"), (pullback.functional, "conv1d")):
        call = getattr(owner, function)
        monkeypatch.setattr(
            owner, function, lambda *own, call=call, **more: enabled.append(cudnn.enabled) or call(*own, **more)
        )
    shape = (1, 4, *[8] * (len(FULL[name].shape) - 2))
    dataclasses.replace(FULL[name], shape=shape).prepare(torch.device("cpu")).compile()
    assert enabled == [False]


def test_settings_and_what_goes_before_a_step_are_not_timed(gpu):
    @contextlib.contextmanager
    def settings():
        gpu.now += 1
        yield

    def before_step():
        gpu.now += 1
        gpu.log.append("before")

    result = measured(gpu, contender(gpu, "A", lambda: 4, settings=settings, before_step=before_step))
    assert result.ours.step_ms == pytest.approx({"python": 4, "gpu": 1})
    assert gpu.log.count("before") == gpu.log.count("A")


def test_a_peer_that_fails_in_a_later_round_has_no_times(gpu):
    result = measured(gpu, contender(gpu, "A", lambda: 10), contender(gpu, "B", lambda: 10 / (gpu.log.count("B") < 15)))
    assert (result.measurements[1].step_ms, result.speedups) == ({}, {})
    assert list(result.ours.step_ms) == ["python", "gpu"]


def test_the_python_clock_outlives_a_blind_profiler(gpu, monkeypatch):
    blind = SimpleNamespace(kineto_results=SimpleNamespace(events=list))
    monkeypatch.setattr(torch.autograd.profiler, "profile", lambda **options: contextlib.nullcontext(blind))
    text = report.as_text([measured(gpu, contender(gpu, "A", lambda: 4))], {})
    assert "|4.000|failed|" in text.replace(" ", "")
    assert "profiler saw no kernels" in text


def test_a_profiled_workload_never_runs_in_the_commands_process(monkeypatch):
    monkeypatch.setattr(run, "_run", lambda *arguments: "here")
    monkeypatch.setattr(run, "_in_processes", lambda *arguments: ["apart"])
    workloads = [SimpleNamespace(name="", profiled=profiled) for profiled in (True, False)]
    assert run.run_all(workloads, CUDA, jobs=1) == ["apart", "here"]


@pytest.mark.sweep
def test_a_process_that_dies_fails_its_row():
    class Fatal:
        name = "fatal"

        def __reduce__(self):
            return os._exit, (1,)

    (result,) = run.run_all([Fatal()], torch.device("cpu"), jobs=2)
    assert "BrokenProcessPool" in result.ours.failure
