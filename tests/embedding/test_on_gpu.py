"""What only a GPU can show: real sizes, equal bits, graphs, memory, and that the host never waits."""

import dataclasses

import pytest
import torch
from embedding_oracle import OPTIMIZERS, Shadow, as_batch, attach, draw_batch, holding, same_bits, snapshot

import pullback
from pullback.bench import timing
from pullback.bench.embedding import Embedding
from pullback.bench.workloads import FULL
from pullback.nn import EmbeddingTables, Table

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
WORKLOADS = {name: workload for name, workload in FULL.items() if isinstance(workload, Embedding)}


def two_tables(dtype=torch.float16):
    torch.manual_seed(0)
    return EmbeddingTables({"a": Table(50, 128), "b": Table(5000, 24, "mean")}, dtype=dtype, device=GPU)


@pytest.mark.parametrize("name", WORKLOADS)
def test_real_batches_are_right_and_repeat(name):
    workload = dataclasses.replace(WORKLOADS[name], rows=[min(rows, 30_000) for rows in WORKLOADS[name].rows])
    x, results = workload.inputs(GPU), []
    for _ in range(3):
        torch.manual_seed(0)
        model = workload.ours(x)
        workload.contender("ours", model, x).check()
        results.append([*model.tables, *model.sums])
    assert same_bits(*results[:2]) and same_bits(*results[1:])


@pytest.mark.parametrize("optimizer", ["row-wise", "lamb"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("widths", [(1, 2, 7), (8, 16, 32), (64, 128, 200), (512, 1000), (2048, 4096)])
def test_every_tile(widths, dtype, optimizer):
    specs = {f"t{width}": Table(300, width) for width in widths}
    shadow = Shadow(EmbeddingTables(specs, dtype=dtype, device=GPU), optimizer)
    shadow.train(*draw_batch(shadow.tables, 133))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_at_a_usual_width(optimizer):
    shadow = Shadow(holding(GPU, torch.randn(200, 128)), optimizer)
    for _ in range(3):
        shadow.train(*draw_batch(shadow.tables, 200))


@pytest.mark.parametrize("rows", [2**25 + 3, 2**31 + 3])
def test_last_row_of_a_huge_table(rows):
    """Past 2**31 elements, and then past 2**31 keys."""
    width, dtype = (64, torch.int32) if rows < 2**31 else (1, torch.int64)
    tables = EmbeddingTables({"t": Table(rows, width), "u": Table(2, width)}, dtype=torch.float16, device=GPU)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    for table in tables.parameters():
        table.detach()[-2:] = 3
    out = tables(*as_batch(GPU, [[rows - 1] * 70, [1]], dtype))
    out.sum().backward()
    assert out[0, ::width].tolist() == [210, 3]
    assert [table[-2:, -1].tolist() for table in tables.parameters()] == [[3, -67], [3, 2]]


def test_output_past_2_31_elements():
    tables, samples = holding(GPU, torch.ones(2, 1024), output_dtype=torch.float16), 2**21 + 1
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    ids = torch.zeros(samples, dtype=torch.int32, device=GPU)
    ids[-1] = 1
    out = tables(ids, lengths=torch.ones_like(ids))
    assert (out[-1] == 1).all()
    gradient = out.detach().zero_()
    gradient[-1] = 3
    out.backward(gradient)
    assert tables["t"].weight[:, -1].tolist() == [1, -2]


def test_one_id_100_000_times():
    tables, lengths = holding(GPU, torch.zeros(100_000, 128)), torch.full((5000,), 20, device=GPU)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    same, gradient = torch.full((100_000,), 7, device=GPU), torch.ones(5000, 128, device=GPU)
    tables(same, lengths=lengths).backward(gradient)
    assert (tables["t"].weight[7] == -100_000).all()
    assert tables["t"].weight.count_nonzero() == 128


def test_scratch_follows_the_batch():
    peaks = []
    for rows in (10**3, 10**7):
        workload = Embedding("", [rows] * 2, [32] * 2, [10] * 2, 4096)
        x = workload.inputs(GPU)
        step = workload.contender("ours", workload.ours(x), x).step
        step()
        peaks.append(timing.memory_mib(step)[0])
    assert peaks[0] == pytest.approx(peaks[1], abs=1)
    assert peaks[1] * timing.MIB < 100 * len(x.ids)


@pytest.mark.parametrize("in_backward", [True, False])
def test_no_host_wait_and_no_new_kernel(in_backward):
    from triton import knobs

    tables = two_tables()
    optimizer, compiled = attach(tables, "adam", in_backward=in_backward), []
    batches = [draw_batch(tables, samples, padding=1) for samples in (7, 1, 16, 4000)]
    uneven = [(draw_batch(tables, sizes, padding=1), sizes) for sizes in ([2, 3], [16, 1], [1, 1])]

    def step(batch, sizes=None):
        tables(*batch, batch_sizes=sizes).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2

    step(batches[0])
    step(*uneven[0])
    torch.cuda.set_sync_debug_mode("error")
    knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
    try:
        for batch in batches[1:]:
            step(batch)
        for batch, sizes in uneven[1:]:
            step(batch, sizes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        knobs.runtime.jit_post_compile_hook = None
    assert not compiled


@pytest.mark.parametrize("in_backward", [True, False])
def test_graph_replays_equal_eager_steps(in_backward):
    batches = [draw_batch(two_tables(), 64, longest=longest) for longest in (6, 3, 5)]
    results = []
    for graphed in (False, True):
        tables = two_tables()
        optimizer = attach(tables, "adam", in_backward=in_backward)
        ids, offsets = torch.full((1000,), -1, device=GPU), torch.zeros_like(batches[0][1])

        def step(tables=tables, optimizer=optimizer, ids=ids, offsets=offsets):
            tables(ids, offsets).float().sin().sum().backward()
            optimizer.step()

        step()  # every bag is empty, so this only warms up
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        for new_ids, new_offsets in batches:
            ids[: len(new_ids)], offsets[:] = new_ids, new_offsets
            optimizer.param_groups[0]["lr"] /= 2
            step()
        results.append(snapshot(tables, optimizer))
    assert same_bits(*results)
    assert results[1][-1] == 3

    ids[0], offsets[1:] = 50, 1
    step()
    with pytest.raises(IndexError, match="has id 50"):
        tables.check_lookups()


def test_capture_that_would_lose_updates_is_refused():
    tables = two_tables()
    optimizer, batch = attach(tables, "sgd", in_backward=False), draw_batch(tables, 4)
    with pytest.raises(RuntimeError, match="must run once"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tables(batch[0].clone(), batch[1])
    tables(*batch).sum().backward()
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tables(*batch).sum().backward()
    with pytest.raises(RuntimeError, match="same graph"):
        optimizer.step()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("in_backward", [True, False])
def test_reduce_overhead(in_backward):
    shadow = Shadow(two_tables(torch.float32), "adam", in_backward=in_backward)

    def lookup(*batch, batch_sizes):
        return shadow.tables(*batch).neg().contiguous() * -1

    compiled, batch = torch.compile(lookup, fullgraph=True, mode="reduce-overhead"), draw_batch(shadow.tables, 8)
    for _ in range(4):
        shadow.train(*batch, lookup=compiled)


def test_side_stream():
    shadow = Shadow(two_tables(), "row-wise")
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            shadow.train(*draw_batch(shadow.tables, 50))


def test_both_paths_round_alike():
    results = []
    for device in ("cpu", GPU):
        tables = holding(device, torch.ones(4, 64), dtype=torch.float16)
        optimizer = pullback.optim.SGD(tables, lr=2**-13, in_backward=True)
        optimizer.load_state_dict(optimizer.state_dict() | {"seed": torch.tensor([1, 2])})
        tables(*as_batch(device, [[0, 3]])).sum().backward()
        results.append(tables["t"].weight.cpu())
    assert torch.equal(*results)


def test_a_tied_and_clipped_step_waits_for_nothing_and_replays():
    results = []
    for graphed in (False, True):
        tables = two_tables(torch.float32)
        optimizer, batch = attach(tables, "adam"), draw_batch(tables, 500)

        def step(tables=tables, optimizer=optimizer, batch=batch):
            tied = next(tables.parameters())
            (tables(*batch).sin().sum() + tied.cos().sum()).backward()
            torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
            optimizer.step()

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda.synchronize()
            step()
            if graphed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                    step()
                step = graph.replay
            torch.cuda.set_sync_debug_mode("error")
            try:
                step(), step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        results.append(snapshot(tables, optimizer))
    assert same_bits(*results) and results[0][-1] == 3


def test_the_norm_of_a_large_batch():
    shadow = Shadow(two_tables(torch.float32), "sgd")
    shadow.check_lookup(*draw_batch(shadow.tables, 3000), weighted=True)
    for number, table in enumerate(shadow.tables.parameters()):
        rows = torch.stack([own for (owner, _), own in shadow.sums.items() if owner == number])
        assert table.grad.norm().item() == pytest.approx(rows.norm().item(), rel=1e-5)
    shadow.optimizer.step()


def test_a_step_on_another_stream_than_its_backward():
    tables = holding(GPU, torch.zeros(2, 4))
    optimizer, batch = pullback.optim.SGD(tables, lr=1), as_batch(GPU, [[0]])
    for _ in range(3):
        out = tables(*batch)
        torch.cuda._sleep(50_000_000)
        out.sum().backward()
        with torch.cuda.stream(torch.cuda.Stream()):
            optimizer.step()
    assert tables["t"].weight[:, 0].tolist() == [-3, 0]
