"""What a warm step costs the host, in Python's calls and bytecodes."""

import collections
import gc
import sys
from unittest import mock

import pytest
import torch

import pullback
from pullback.compat import fbgemm
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.call import BadIds, Batch, Schema
from pullback.ops.embedding.routes import Routes
from pullback.runtime import plan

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
def test_a_warm_step_runs_little_python_and_none_for_each_table(device, kind, most):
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


def recordings(call, sizes):
    with mock.patch.object(plan, "_record", wraps=plan._record) as record:
        for own in sizes:
            call(*own)
    return record.call_count


SEEN = [(100 + 7 * n, 3 + n) for n in range(plan.SHAPES_BEFORE_SYMBOLS + 1)]
NEW = [(2, 2), (256, 16), (257, 17), (4096, 129), (4999, 2)]


@pytest.mark.parametrize("form", ["offsets", "lengths", "batch_sizes"])
@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_new_numbers_of_ids_and_samples_record_no_plan(device, form, pooling):
    tables = EmbeddingTables({name: Table(4, 8, pooling) for name in "ab"}, device=device)
    optimizer = pullback.optim.SGD(tables)

    def step(count, samples):
        ids, offsets = (torch.zeros(size, dtype=torch.int32, device=device) for size in (count, 2 * samples + 1))
        bags = {"lengths": offsets[:-1]} if form == "lengths" else {"offsets": offsets}
        sizes = [samples - 1, samples + 1] if form == "batch_sizes" else None
        weights = torch.ones(count, device=device, requires_grad=True)
        tables(ids, weights=weights, batch_sizes=sizes, **bags).sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()

    assert recordings(step, SEEN) > 0
    assert recordings(step, NEW) == 0


@pytest.mark.parametrize("shard_rows", [2, 4])
def test_routing_new_numbers_records_no_plan(device, shard_rows):
    routes = Routes(Schema(("t",), (4,), (8,), ("mean",), (0, 0), BadIds(reported=True)), [shard_rows])

    def route(count, samples):
        ids, offsets = (torch.zeros(size, dtype=torch.int64, device=device) for size in (count, 2 * samples + 1))
        assert routes.route(Batch(ids, offsets, None, []), torch.float32).lengths.shape == (routes.slots, samples)

    assert recordings(route, SEEN) > 0
    assert recordings(route, NEW) == 0


def test_a_plain_step_calls_no_operator(device):
    look_up, finish = model("default", 1, device)
    ids, offsets = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(2, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        look_up(ids, offsets).sum().backward()
        finish()
    names = {event.name for event in profile.events()}
    assert "aten::sort" in names and not any(name.startswith("pullback::") for name in names)
