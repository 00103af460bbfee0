"""What a warm step costs the host, in Python's calls and bytecodes."""

import collections
import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from embedding_recordings import through_tritons_dispatch

import pullback
from pullback.compat import fbgemm
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.tables import all_table_sets
from pullback.optim import _others

pytestmark = pytest.mark.real_plans


@pytest.fixture
def device(kernel_device, monkeypatch):
    """On which the interpreter runs nothing, for it is Python too."""
    if kernel_device.type == "cpu":
        monkeypatch.setattr("pullback.runtime.launch._run", lambda *_: None)
    with torch.autograd.set_multithreading_enabled(False):
        yield kernel_device


def model(kind, count, device):
    """Its lookup, and what follows the backward."""
    if kind == "fbgemm":
        places = ("DEVICE", "CUDA") if device.type == "cuda" else ("HOST", "CPU")
        spec = 4, 8, fbgemm.EmbeddingLocation[places[0]], fbgemm.ComputeDevice[places[1]]
        return fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec] * count, optimizer=fbgemm.OptimType.ADAM), list
    specs = {f"t{n}": Table(4, 8, frozen=kind == "half frozen" and n < count // 2) for n in range(count)}
    tables = EmbeddingTables(specs, device=device)
    optimizer = pullback.optim.Adam(tables, in_backward=kind == "in_backward" or None)
    others = [torch.optim.SGD([torch.ones(1), *tables.parameters()])] if kind == "beside torch's" else []
    return tables, lambda: ([own.step() for own in (*others, optimizer)], optimizer.zero_grad())


def cost_of(step):
    counts = collections.Counter()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        counts[event] += 1
        counts["our calls"] += event == "call" and frame.f_globals.get("__name__", "").startswith("pullback")
        return trace

    gc.collect()
    gc.disable()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(before)
        gc.enable()
    return counts


@pytest.mark.parametrize(
    ("kind", "most"),
    [
        ("default", 180),
        ("half frozen", 190),
        ("weighted", 210),
        ("accumulating", 310),
        ("beside torch's", 210),
        ("in_backward", 110),
        ("fbgemm", 110),
    ],
)
def test_a_warm_step_runs_little_python_and_none_for_each_table(device, kind, most, monkeypatch):
    earlier = list(all_table_sets())  # torch's optimizers look at each, and other tests may have left some
    monkeypatch.setattr(_others, "all_table_sets", lambda: [own for own in all_table_sets() if own not in earlier])

    def cost(count):
        (look_up, finish), offsets = model(kind, count, device), torch.arange(count + 1, device=device)
        ids = torch.zeros(count, dtype=torch.int64, device=device)
        weights = torch.ones(count, device=device, requires_grad=True) if kind == "weighted" else None

        def step():
            for _ in range(1 + (kind == "accumulating")):
                look_up(ids, offsets, weights).sum().backward()
            finish()

        step(), step(), cost_of(step)  # Python 3.12 traces no bytecodes at the first asking
        return cost_of(step)

    few, many = cost(2), cost(200)
    assert few == many and few["opcode"] > 0
    assert few["our calls"] <= most


@pytest.mark.slow
def test_new_numbers_of_ids_and_samples_record_no_plan():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for name, (first, new) in process.submit(through_tritons_dispatch).result().items():
            assert first > 0 and new == 0, name


def test_a_plain_step_calls_no_operator(device):
    look_up, finish = model("default", 1, device)
    ids, offsets = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(2, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        look_up(ids, offsets).sum().backward()
        finish()
    names = {event.name for event in profile.events()}
    assert "aten::sort" in names and not any(name.startswith("pullback::") for name in names)
