"""Tables in host memory, beside twins on the device. On a CPU the interpreter runs the cache all the same."""

import contextlib
import copy
import io
import itertools
import pickle
import random
import re
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.checkpoint
import torch.utils.flop_counter
from embedding_oracle import OPTIMIZERS, as_batch, attach, draw_batch, same_bits, snapshot

import pullback
from pullback.nn import EmbeddingTables, Table
from pullback.ops.embedding.host_tensor import HostTensor
from pullback.runtime import host_memory

SHAPES = {"a": (40, 8), "b": (9, 20), "c": (30, 4)}
SLOT = 32 + 13  # for a row of 8 floats, with no state


def twins(device, locations=("host", "device", "host"), cache_bytes=0, shapes=SHAPES, table=(), **options):
    def made(locations):
        torch.manual_seed(1)
        specs = {
            name: Table(*shape, **dict(table), location=location)
            for (name, shape), location in zip(shapes.items(), locations, strict=False)
        }
        return EmbeddingTables(specs, device=device, cache_bytes=cache_bytes, **options)

    return made(locations), made(["device"] * len(shapes))


def attach_alike(pair, name, **options):
    return [(torch.manual_seed(2), attach(tables, name, **options))[1] for tables in pair]


def one_table(device, slots, rows=32):
    return EmbeddingTables({"t": Table(rows, 8, location="host")}, device=device, cache_bytes=slots * SLOT)


def trained(device, optimizer="adam", steps=2, **options):
    pair = twins(device, **options)
    optimizers = attach_alike(pair, optimizer)
    for _ in range(steps):
        step_alike(pair, optimizers)
    return pair, optimizers


def step_alike(pair, optimizers):
    batch, outs = draw_batch(pair[1], 3), []
    for tables, optimizer in zip(pair, optimizers, strict=True):
        outs.append(tables(*batch))
        outs[-1].square().sum().backward()
        optimizer.step()
    assert torch.equal(*outs)


def are_alike(pair, optimizers):
    ours, theirs = ([own.cpu() for own in snapshot(*both)] for both in zip(pair, optimizers, strict=True))
    return same_bits(ours, theirs)


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def check_slots(tables):
    """The map from rows to slots, and the one back, agree."""
    if (slots := tables._table_set.cache.slots) is not None:
        keys, slot_of = slots.buffers.keys.long(), slots.buffers.map.slots.long()
        tables.cache_stats()  # which waits for a prefetch
        taken = (keys >= 0).nonzero()[:, 0]
        assert torch.equal(slot_of[keys[taken]], taken) and (slot_of >= 0).sum() == len(taken)
        assert not slots.buffers.map.dirty[keys < 0].any()


class Events:
    """Each does the same to both twins."""

    def __init__(self, device, seed):
        self.random = choose = random.Random(seed)
        pooling = choose.choice(["sum", "mean", "none"])
        shapes = {name: (rows, 12 if pooling == "none" else dim) for name, (rows, dim) in SHAPES.items()}
        self.pair = twins(
            device,
            choose.choice([("host", "device", "host"), ("host",) * 3, ("device", "host", "device")]),
            choose.choice([0, 330, 900, 3000, 2**20]),
            shapes,
            {"pooling": pooling, "padding_idx": choose.choice([None, 0])},
            features=choose.choice([None, ["c", "a", "b", "a"]]),
            dtype=choose.choice([torch.float32, torch.float16]),
        )
        self.settings = {"name": choose.choice(list(OPTIMIZERS)), "in_backward": choose.random() < 0.3}
        self.optimizers = attach_alike(self.pair, **self.settings)
        self.waiting, self.open, self.saved = [], [], None
        torch.manual_seed(seed)

    def both(self):
        return zip(self.pair, self.optimizers, strict=True)

    def prefetch(self):
        self.waiting.append(draw_batch(self.pair[1], self.random.choice([1, 2, 5])))
        for tables in self.pair:
            tables.prefetch(*self.waiting[-1])

    def look_up(self):
        if not self.waiting or self.random.random() < 0.2:
            self.waiting.append(draw_batch(self.pair[1], self.random.choice([1, 2, 5])))
        ids, offsets = self.waiting.pop(self.random.randrange(len(self.waiting)))
        weights = torch.randn(len(ids), device=ids.device)
        weights = [weights.clone().requires_grad_() for _ in self.pair]
        outs = [tables(ids, offsets, own) for tables, own in zip(self.pair, weights, strict=True)]
        assert torch.equal(*outs)
        self.open.append((outs, weights))

    def backward(self):
        if not self.open:
            self.look_up()
        outs, weights = self.open.pop(0)
        gradient = torch.randn_like(outs[0])
        for out in outs:
            out.backward(gradient)
        assert torch.equal(weights[0].grad, weights[1].grad)

    def step(self):
        self.backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def save(self):
        self.saved = [through_a_file((tables.state_dict(), own.state_dict())) for tables, own in self.both()]
        torch.testing.assert_close(self.saved[0][0], self.saved[1][0], rtol=0, atol=0, check_device=False)
        torch.testing.assert_close(*(own[1]["state"] for own in self.saved), rtol=0, atol=0, check_device=False)

    def load(self):
        """Each from the other's."""
        for (tables, optimizer), (weights, state) in zip(self.both(), (self.saved or [])[::-1], strict=False):
            tables.load_state_dict(weights)
            optimizer.load_state_dict(state)

    def write(self):
        name = self.random.choice(list(SHAPES))
        for tables in self.pair:
            tables[name].weight.data[:3] *= 0.5

    def freeze(self):
        name, flag = self.random.choice(list(SHAPES)), self.random.random() < 0.6
        for tables in self.pair:
            tables[name].requires_grad_(flag)

    def start_again(self):
        self.optimizers = attach_alike(self.pair, **self.settings)


RATES = {"prefetch": 5, "look_up": 2, "backward": 2, "step": 9, "save": 1, "load": 1, "write": 0.5, "freeze": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(6, 24))])
def test_no_update_is_lost_in_any_sequence_of_events(kernel_device, seed):
    events = Events(kernel_device, seed)
    for name in events.random.choices([*RATES, "start_again"], [*RATES.values(), 0.3], k=20):
        getattr(events, name)()
        if kernel_device.type == "cpu":  # on a GPU, this would end a prefetch's flight
            check_slots(events.pair[0])
    assert events.pair[0].cache_stats().rows_fetched > 0
    assert are_alike(events.pair, events.optimizers)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(1, 1, 1), (3, 7, 5), (40, 8, 600)])
def test_any_widths_and_mixed_dtypes(kernel_device, dims):
    def made(location):
        torch.manual_seed(1)
        kinds = zip("abc", dims, (torch.float16, torch.float32, torch.float16), strict=True)
        specs = {name: Table(12, dim, dtype=dtype, location=location) for name, dim, dtype in kinds}
        return EmbeddingTables(specs, device=kernel_device, cache_bytes=40 * max(*dims, 4))

    optimizers = attach_alike(pair := [made("host"), made("device")], "partial-adam")
    for _ in range(3):
        step_alike(pair, optimizers)
    assert are_alike(pair, optimizers) and pair[0].cache_stats().rows_written_back > 0


def test_every_path_trains_like_the_device(device):
    assert are_alike(*trained(device))


def test_a_batch_size_for_each_feature(kernel_device):
    pair = twins(kernel_device)
    batch, sizes = draw_batch(pair[1], [1, 4, 2]), [1, 4, 2]
    pair[0].prefetch(*batch, batch_sizes=sizes)
    assert torch.equal(*(tables(*batch, batch_sizes=sizes) for tables in pair))
    assert pair[0].cache_stats().ids == batch[1][1] + batch[1][7] - batch[1][5]


def test_each_distinct_row_moves_once_each_way_and_only_if_it_changed(kernel_device):
    tables = one_table(kernel_device, 0)
    optimizer = pullback.optim.SGD(tables)
    for _ in range(2):  # the first update makes new slots, with room for the optimizer's state
        tables(*as_batch(kernel_device, [[3, 3, 9], [3, 1, 9]])).sum().backward()
        optimizer.step()
    tables(*as_batch(kernel_device, [[3, 4, 4]]))
    assert tables.cache_stats() == (15, 1, 3 + 3 + 1, 0)
    tables.flush()
    assert tables.cache_stats().rows_written_back == 3


def test_a_cache_that_can_hold_every_row_touched_evicts_none(kernel_device):
    tables, order = one_table(kernel_device, 24), torch.randperm(32)[:24].tolist()
    for first in [*range(0, 24, 3)] * 2:
        tables(*as_batch(kernel_device, [order[first : first + 3]]))
    assert tables.cache_stats() == (48, 24, 24, 0) and tables.cache_stats().hit_rate == 0.5


def test_hot_rows_outlast_a_scan(kernel_device):
    tables = one_table(kernel_device, 8)
    for cold in range(2, 32, 2):
        tables(*as_batch(kernel_device, [[0, 1, cold, cold + 1]]))
    assert tables.cache_stats().hits == 2 * 14


def test_a_prefetch_spares_the_rows_that_wait_for_their_update(kernel_device):
    tables = one_table(kernel_device, 4)
    first, second = as_batch(kernel_device, [[5, 6, 7]]), as_batch(kernel_device, [[1, 2, 3]])
    tables(*first)
    tables.prefetch(*second)
    assert tables.cache_stats().rows_fetched == 4
    assert tables._table_set.cache.slots.buffers.keys.tolist() == [5, 6, 7, 1]
    tables(*second)
    assert tables.cache_stats().ids == 6  # the lookup fetched nothing again


def test_bad_ids_and_offsets_fetch_nothing_and_are_reported_by_the_lookup(kernel_device):
    tables = one_table(kernel_device, 4)
    ids, offsets = as_batch(kernel_device, [[-1, 32, 2**40, 7]])
    tables.prefetch(ids, offsets + 3)
    tables.prefetch(ids, offsets)
    assert tables.cache_stats().rows_fetched == 1
    with pytest.raises(IndexError, match="must be 0 to 31"):
        tables(ids, offsets)
        tables.check_lookups()


READS = {
    "an operator": lambda weight: weight + 0,
    "a view": lambda weight: weight.detach().T[:, :].T.clone(),
    "cpu": lambda weight: weight.cpu(),
    "tolist": lambda weight: torch.tensor(weight.tolist()),
    "numpy": lambda weight: torch.from_numpy(weight.numpy(force=True)),
    "a copy": lambda weight: copy.deepcopy(weight),
    "a file": lambda weight: through_a_file(weight),
    "copy_": lambda weight: torch.empty(weight.shape).copy_(weight),
    "inference mode": torch.inference_mode()(lambda weight: weight.reshape(-1).to(torch.float64).view(weight.shape)),
}


@pytest.mark.slow
@pytest.mark.parametrize("read", READS)
def test_whatever_reads_a_table_or_a_state_gets_the_latest_rows(kernel_device, read):
    pair, optimizers = trained(kernel_device, steps=1)
    for held in (
        [own["a"].weight for own in pair],
        [own.state[own.param_groups[0]["params"][0]]["exp_avg"] for own in optimizers],
    ):
        step_alike(pair, optimizers)
        assert torch.equal(READS[read](held[0]).cpu().float(), held[1].cpu())


def test_a_state_dict_is_on_the_cpu_and_stays_up_to_date(kernel_device):
    pair, optimizers = trained(kernel_device)
    held, state = pair[0].state_dict()["a.weight"], optimizers[0].state_dict()["state"]["a"]["exp_avg"]
    step_alike(pair, optimizers)
    saved = through_a_file(held)
    assert held.is_cpu and state.is_cpu and type(saved) is torch.Tensor
    assert torch.equal(saved, pair[1]["a"].weight.cpu())


WRITES = {
    "init": lambda tables: torch.nn.init.constant_(tables["a"].weight, 2),
    "data": lambda tables: setattr(tables["a"].weight, "data", tables["a"].weight.detach() * 2),
    "a parameter": lambda tables: setattr(tables["a"], "weight", torch.nn.Parameter(tables["a"].weight.detach() * 2)),
    "a state dict": lambda tables: tables.state_dict()["a.weight"].fill_(3),
    "assign": lambda tables: tables.load_state_dict(copy.deepcopy(tables.state_dict()), assign=True),
    "swap": lambda tables: torch.utils.swap_tensors(
        tables["a"].weight, torch.nn.Parameter(tables["a"].weight.detach() * 2)
    ),
    "half": lambda tables: tables.half(),
    "half and back": lambda tables: tables.half().float(),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
def test_the_next_step_sees_whatever_writes_a_table(kernel_device, write):
    pair, optimizers = trained(kernel_device)
    for tables in pair:
        WRITES[write](tables)
    step_alike(pair, optimizers)
    assert are_alike(pair, optimizers)
    assert isinstance(pair[0]["a"].weight, HostTensor) == (write not in ("a parameter", "swap"))


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))], ids=["copy", "pickle"])
def test_a_copy_is_in_host_memory_too_and_trains_alike(kernel_device, copied):
    pair, optimizers = trained(kernel_device, cache_bytes=2000)
    tables, optimizer = copied((pair[0], optimizers[0]))
    before = snapshot(pair[0], optimizers[0])
    step_alike((tables, pair[1]), (optimizer, optimizers[1]))
    assert are_alike((tables, pair[1]), (optimizer, optimizers[1])) and same_bits(
        before, snapshot(pair[0], optimizers[0])
    )
    weight = tables["a"].weight
    assert {type(weight), *map(type, optimizer.state[weight].values())} == {HostTensor}
    assert tables.cache_stats().rows_fetched > 0


@pytest.mark.parametrize("way", ["to_empty", "assign", "from the CPU"])
def test_a_table_that_is_made_elsewhere_ends_up_in_host_memory(device, way):
    theirs, tables = twins(device)[1], twins("cpu" if way == "from the CPU" else "meta")[0]
    tables = tables.to_empty(device=device) if way == "to_empty" else tables
    tables.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=way == "assign")
    tables.to(device)
    assert [type(own) is HostTensor for own in tables.parameters()] == [True, False, True]
    step_alike(pair := (tables, theirs), optimizers := attach_alike(pair, "row-wise"))
    assert are_alike(pair, optimizers)


def test_a_table_on_the_device_stays_one_when_assigned_a_host_tables_weight():
    ours, theirs = twins("cpu")
    theirs.load_state_dict(ours.state_dict(), assign=True)
    torch.nn.init.zeros_(ours["a"].weight)
    assert {type(own) for own in theirs.parameters()} == {torch.nn.Parameter} and theirs["a"].weight.all()


def test_sharing_memory_between_processes_is_refused():
    with pytest.raises(NotImplementedError, match="cannot be shared between processes"):
        one_table("cpu", 4).share_memory()


@pytest.fixture
def two_storages(monkeypatch):
    """As on a GPU, whose tensor and the CPU's share memory but no storage."""

    def mapped_bytes(count, device):
        pages = bytearray(count)
        return torch.frombuffer(pages, dtype=torch.uint8), torch.frombuffer(pages, dtype=torch.uint8)

    monkeypatch.setattr("pullback.ops.embedding.host_tensor.mapped_bytes", mapped_bytes)


def test_a_state_dict_that_goes_to_another_process_leaves_the_table_where_it_is(two_storages):
    pair, optimizers = trained(torch.device("cpu"))
    ForkingPickler.dumps(pair[0].state_dict())
    step_alike(pair, optimizers)
    assert torch.equal(pair[0].state_dict()["a.weight"], pair[1]["a"].weight)


def test_moving_a_gpu_models_entry_to_the_cpu_takes_a_snapshot():
    entry = one_table("cpu", 4).state_dict()["t.weight"]
    assert entry.cpu() is entry
    entry.memory.device = torch.device("meta")  # any but the CPU
    snapshots = entry.detach().cpu(), entry.to("cpu")
    entry.zero_()
    assert all(type(own) is torch.Tensor and own.all() for own in snapshots)


def test_an_asynchronous_save(kernel_device, tmp_path):
    pair, optimizers = trained(kernel_device)
    expected, saving = (
        pair[1]["a"].weight.detach().cpu().clone(),
        dcp.async_save(pair[0].state_dict(), checkpoint_id=tmp_path),
    )
    step_alike(pair, optimizers)
    saving.result()
    dcp.load(pair[0].state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(pair[0]["a"].weight.cpu(), expected)


def test_a_conversion_reaches_the_rest_of_the_module_and_frees_the_cache(kernel_device):
    tables = trained(kernel_device)[0][0]
    tables["a"].norm, tables["a"].scale = torch.nn.LayerNorm(2), torch.nn.Buffer(torch.ones(1))
    tables.double()
    assert {own.dtype for own in tables["a"].state_dict().values()} == {torch.float64}
    assert tables._table_set.cache.slots is None
    weight = (tables := one_table("meta", 4))["t"].weight
    assert tables.half()["t"].weight is weight


def test_ids_that_must_be_copied_are_known_from_their_prefetch(kernel_device):
    module = pullback.nn.Embedding.from_pretrained(torch.randn(9, 4), location="host", device=kernel_device)
    ids = torch.arange(9, device=kernel_device).view(3, 3)
    module.prefetch(ids[:, :-1])
    _taking_its_address = torch.empty_like(ids[:, :-1])
    assert torch.equal(module(ids[:, :-1]), module.weight[ids[:, :-1]]) and module.cache_stats().ids == 6


@pytest.mark.slow
def test_two_modules_that_share_a_weight_see_each_others_updates(kernel_device):
    pair, optimizers = trained(kernel_device)
    other = twins(kernel_device)[0]
    other["a"].weight = pair[0]["a"].weight
    for _ in range(2):
        step_alike(pair, optimizers)
        batch = draw_batch(pair[1], 3)
        assert torch.equal(other(*batch)[:, :8], pair[1](*batch)[:, :8])
    assert are_alike(pair, optimizers)


@pytest.mark.slow
def test_clipping_scaling_and_zeroing_leave_the_cache_warm(kernel_device):
    pair, optimizers = trained(kernel_device, cache_bytes=2**20)
    before, batch = pair[0].cache_stats(), draw_batch(pair[1], 3)
    for tables, optimizer in zip(pair, optimizers, strict=True):
        scaler = torch.amp.GradScaler(kernel_device.type, init_scale=8.0)
        scaler.scale(tables(*batch).square().sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 0.1)
        scaler.step(optimizer)
        tables.zero_grad()
    assert pair[0].cache_stats().rows_written_back == before.rows_written_back
    assert are_alike(pair, optimizers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["tied", "torch's optimizer", "compiled", "tied and compiled", "checkpointed", "in a mode"]
)
def test_other_ways_to_train(kernel_device, use, fresh_compiler):
    pair, optimizers = trained(kernel_device, steps=1)
    if use == "torch's optimizer":
        pair, optimizers = copy.deepcopy(pair), None
    batch = draw_batch(pair[1], 3)
    for number, tables in enumerate(pair):

        def loss(tables=tables):
            out = tables(*batch)
            return (out[:, :8] @ tables["a"].weight.T if "tied" in use else out).square().sum()

        if "compiled" in use:
            loss = torch.compile(loss, backend="aot_eager")
        for _ in range(2):
            with torch.utils.flop_counter.FlopCounterMode(display=False) if use == "in a mode" else torch.enable_grad():
                (
                    torch.utils.checkpoint.checkpoint(loss, use_reentrant=False) if use == "checkpointed" else loss()
                ).backward()
            (optimizers[number] if optimizers else torch.optim.SGD(tables.parameters(), 0.01)).step()
            tables.zero_grad()
    assert same_bits(*([own.detach().cpu() for own in tables.parameters()] for tables in pair))


@pytest.mark.slow
def test_a_thread_prefetches_while_another_trains(kernel_device):
    pair, optimizers = trained(kernel_device, cache_bytes=1500)
    batches = [draw_batch(pair[1], 3) for _ in range(6)]
    thread = threading.Thread(target=lambda: [pair[0].prefetch(*batch) for batch in batches])
    thread.start()
    for batch in batches[:3]:
        # The interpreter can run only one kernel at a time.
        with pair[0]._table_set.cache.turn(kernel_device) if kernel_device.type == "cpu" else contextlib.nullcontext():
            pair[0](*batch).sum().backward()
            optimizers[0].step()
    thread.join()
    for batch in batches[:3]:
        pair[1](*batch).sum().backward()
        optimizers[1].step()
    assert are_alike(pair, optimizers)


@pytest.mark.slow
def test_an_exported_program_sees_later_updates(kernel_device):
    pair, optimizers = trained(kernel_device)
    program = torch.export.export(pair[0], batch := draw_batch(pair[1], 3)).module()
    step_alike(pair, optimizers)
    assert torch.equal(program(*batch), pair[1](*batch))


@pytest.fixture
def allocations(monkeypatch):
    made, allocate = [], host_memory.mapped_bytes
    monkeypatch.setattr(
        "pullback.ops.embedding.host_tensor.mapped_bytes", lambda *own: (made.append(own), allocate(*own))[1]
    )
    return made


@pytest.mark.parametrize(
    ("table", "cache_bytes", "error", "message"),
    [
        (Table(10, 8, location="host"), SLOT - 1, ValueError, f"cache_bytes must be 0, or at least {SLOT} to hold"),
        (Table(10, 8, location="host"), -1, ValueError, "cache_bytes must be at least 0"),
        (Table(10, 8, location="host"), 1e9, TypeError, "cache_bytes must be an int"),
        (Table(2**32, 4096, location="host"), 0, MemoryError, r"host tables would take 64.00 TiB of host memory, but"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_allocated(allocations, table, cache_bytes, error, message):
    with pytest.raises(error, match=message):
        EmbeddingTables({"small": Table(4, 4, location="host"), "t": table}, cache_bytes=cache_bytes)
    assert not allocations


def test_an_optimizer_that_does_not_fit_is_refused_and_the_last_one_stays(allocations, monkeypatch):
    tight, roomy = one_table("cpu", 2), one_table("cpu", 0)
    kept = [pullback.optim.SGD(own) for own in (tight, roomy)]
    allocations.clear()
    with pytest.raises(ValueError, match="at least 109 to hold the widest host table's row with its optimizer's state"):
        pullback.optim.Adam(tight)
    monkeypatch.setattr(host_memory, "free_host_memory", lambda: 2047)
    with pytest.raises(MemoryError, match=r"state for the host tables would take 2\.00 KiB"):
        pullback.optim.Adam(roomy)
    assert not allocations and [own._table_set.optimizer for own in (tight, roomy)] == [own._updater for own in kept]


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, float("inf")),
        ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   9 kB\n"}, 9216),
        (
            {
                "proc/meminfo": "MemAvailable: 9 kB\n",
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/step/memory.current": "10\n",
                "sys/fs/cgroup/job/memory.max": "5000\n",
                "sys/fs/cgroup/job/memory.current": "4000\n",
                "sys/fs/cgroup/job/memory.stat": "anon 3\ninactive_file 200\nactive_file 30\n",
            },
            1230,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/outside/the/container\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000\n",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
            },
            1200,
        ),
    ],
    ids=["no proc", "no limit", "cgroups 2", "cgroups 1"],
)
def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    assert host_memory.free_host_memory() == free


@pytest.mark.gpu
def test_tables_larger_than_the_gpus_share_train_with_prefetches_in_flight():
    shapes, batch_size = {"a": (2**21, 128), "b": (2**20, 64)}, 2**14
    pair = twins("cuda", ("host", "host"), 2**24, shapes)
    optimizers = attach_alike(pair, "row-wise")
    offsets = torch.arange(2 * batch_size + 1, device="cuda") * 2
    batches = [(torch.rand(4 * batch_size, device="cuda") ** 4 * 2**20).long() for _ in range(30)]
    for tables, optimizer in zip(pair, optimizers, strict=True):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for ids, following in itertools.pairwise(batches):
            out = tables(ids, offsets)
            tables.prefetch(following, offsets)
            out.square().sum().backward()
            optimizer.step()
        assert torch.cuda.max_memory_allocated() - before < 2**28
    assert pair[0].state_dict()["a.weight"].is_pinned() and 0 < pair[0].cache_stats().hit_rate < 1
    assert are_alike(pair, optimizers)


@pytest.mark.slow
def test_the_example_learns():
    """In a process of its own, as it caps the GPU's memory."""
    script = Path(__file__).parents[2] / "examples" / "train_host_tables.py"
    printed = subprocess.run([sys.executable, script, "--steps=100"], capture_output=True, text=True, check=True).stdout
    first, last = map(float, re.match(r"Loss (\S+) to (\S+)", printed).groups())
    assert last < 0.8 * first


@pytest.mark.gpu
def test_a_graph_refuses_to_capture_them():
    tables, batch = one_table("cuda", 4), as_batch("cuda", [[1]])
    tables(*batch)
    with pytest.raises(RuntimeError, match="cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tables(*batch)
