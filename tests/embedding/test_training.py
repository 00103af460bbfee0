"""Several steps of training against float64."""

import pytest
import torch
from embedding_oracle import OPTIMIZERS, Shadow, as_batch, assert_near, draw_batch, holding
from hypothesis import given, settings
from hypothesis import strategies as st

from pullback.nn import EmbeddingTables, Table


def two_tables(device, **options):
    specs = {"a": Table(4, 8), "b": Table(40, 6, "mean")}
    return EmbeddingTables(specs, ["a", "b", "a"], device=device, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers(device, optimizer):
    shadow = Shadow(two_tables(device), optimizer)
    for _ in range(3):
        shadow.train(*draw_batch(shadow.tables, 3))


def test_weights_clipping_and_max_norm(device):
    shadow = Shadow(two_tables(device), "row-wise-l2", max_gradient=0.5, max_norm=2.4)
    for _ in range(2):
        shadow.train(*draw_batch(shadow.tables, 5, padding=3), weighted=True)


def test_mixed_dtypes_and_widths(device):
    specs = {
        "fp16": Table(9, 24, dtype=torch.float16),
        "bf16": Table(9, 8, "mean", dtype=torch.bfloat16),
        "frozen": Table(9, 16, frozen=True),
        "wide": Table(3, 520),
        "unused": Table(2, 8),
    }
    shadow = Shadow(EmbeddingTables(specs, ["wide", "fp16", "frozen", "bf16"], device=device), "partial-adam")
    for _ in range(2):
        shadow.train(*draw_batch(shadow.tables, 4, dtype=torch.int32), weighted=True)


@pytest.mark.parametrize("batch_sizes", [None, [[2, 0], [0, 0], [1, 4]]])
def test_no_pooling(device, batch_sizes):
    specs = {"a": Table(5, 136, "none"), "b": Table(30, 136, None, dtype=torch.float16)}
    shadow = Shadow(EmbeddingTables(specs, ["b", "a", "b"], device=device), "row-wise")
    samples = list(map(sum, batch_sizes)) if batch_sizes else 4
    shadow.train(*draw_batch(shadow.tables, samples, padding=2), weighted=True, batch_sizes=batch_sizes)


@pytest.mark.parametrize("batch_sizes", [[[9, 2], [1, 0], [0, 3]], [[3], [2], [0]], [[0], [2], [3]]])
def test_a_batch_size_per_feature(device, batch_sizes):
    shadow = Shadow(two_tables(device), "row-wise")
    shadow.train(*draw_batch(shadow.tables, list(map(sum, batch_sizes))), weighted=True, batch_sizes=batch_sizes)


def test_segments_of_every_length_across_chunks(device):
    longest = 1500 if device.type == "cuda" else 100
    lengths = [1, 2, 3, 4, 5, 1, longest, 16, 16, 15, 17, 1, 32, 33, 31]
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    bags = [bag.tolist() for bag in ids[torch.randperm(len(ids))].chunk(8)]
    Shadow(holding(device, torch.randn(len(lengths), 8)), "adam").train(*as_batch(device, bags))


def test_micro_batches_make_one_update(device):
    shadow = Shadow(two_tables(device), "adam", in_backward=False, max_gradient=1.0)
    for _ in range(2):
        shadow.check_lookup(*draw_batch(shadow.tables, 2, padding=1), weighted=True)
        shadow.check_lookup(*draw_batch(shadow.tables, 0))
        shadow.check_lookup(*draw_batch(shadow.tables, [1, 2, 3]), batch_sizes=[[1], [2], [3]])
        shadow.check_tables()
        shadow.train(*draw_batch(shadow.tables, 3))


def test_sparse_gradients_without_an_optimizer(device):
    specs = {"a": Table(4, 8, dtype=torch.float16), "frozen": Table(5, 8, frozen=True), "b": Table(40, 6, "mean")}
    shadow = Shadow(EmbeddingTables(specs | {"unused": Table(3, 2)}, ["a", "b", "frozen", "a"], device=device))
    shadow.check_lookup(*draw_batch(shadow.tables, 6, padding=2), weighted=True)
    for number, table in enumerate(shadow.tables.parameters()):
        if not table.requires_grad:
            assert table.grad is None
            continue
        rows = sorted(row for owner, row in shadow.sums if owner == number)
        gradient = table.grad.coalesce()
        assert gradient.indices()[0].tolist() == rows
        for row, values in zip(rows, gradient.values(), strict=True):
            assert_near(f"row {row} of table {number}", values, shadow.sums[number, row])


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "SparseAdam"])
def test_torchs_optimizers_track_embedding_bag(device, optimizer):
    plain = torch.nn.EmbeddingBag(6, 8, mode="sum", sparse=True, include_last_offset=True, device=device)
    models = holding(device, plain.weight.detach()), plain
    optimizers = [getattr(torch.optim, optimizer)(model.parameters(), lr=0.1) for model in models]
    for _ in range(2):
        batch = draw_batch(models[0], 4)
        for model, own in zip(models, optimizers, strict=True):
            own.zero_grad()
            model(*batch).sin().sum().backward()
            own.step()
    torch.testing.assert_close(models[0]["t"].weight, plain.weight)


def test_gradcheck(device):
    tables = two_tables(device, dtype=torch.float64)
    ids, offsets = draw_batch(tables, 2)

    def look_up(weights, *values):
        parameters = dict(zip(("a.weight", "b.weight"), values, strict=True))
        return torch.func.functional_call(tables, parameters, (ids, offsets, weights))

    class Dense(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient.to_dense())

    leaves = [torch.randn(shape, device=device, dtype=torch.float64) for shape in (len(ids), (4, 8), (40, 6))]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    assert torch.autograd.gradcheck(lambda w, *values: look_up(w, *map(Dense.apply, values)), leaves, fast_mode=True)


def test_strided_arguments_and_gradients(device):
    shadow = Shadow(holding(device, torch.randn(9, 8)), "sgd")
    ids, offsets = (x.repeat_interleave(2)[1::2] for x in draw_batch(shadow.tables, 5))
    wide = torch.randn(5, 24, device=device)
    for gradient in (wide[:, 8:16], wide[:, 1:9], wide[:, ::3], wide[0, :8].expand(5, 8), wide[0, 0].expand(5, 8)):
        shadow.run(ids, offsets, None, gradient)
        shadow.tables(ids, offsets).backward(gradient)
        shadow.optimizer.step()
        shadow.step()
        shadow.check_tables()


def test_misaligned_table(device):
    tables = holding(device, torch.zeros(9, 8))
    tables["t"].weight.data = torch.randn(73, device=device)[1:].view(9, 8)
    Shadow(tables, "row-wise").train(*draw_batch(tables, 5), weighted=True)


TABLES = st.builds(
    Table,
    rows=st.sampled_from([1, 3, 50]),
    dim=st.sampled_from([1, 3, 4, 12, 16, 40, 128, 130]),
    pooling=st.sampled_from(["sum", "mean"]),
    frozen=st.sampled_from([False, False, True]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(4))
@settings(max_examples=4)
@given(data=st.data())
def test_random_cases(device, share, data):
    torch.manual_seed(share)
    specs = {f"t{n}": table for n, table in enumerate(data.draw(st.lists(TABLES, min_size=1, max_size=3)))}
    features = data.draw(st.lists(st.sampled_from(list(specs)), min_size=1, max_size=4))
    tables = EmbeddingTables(specs, features, output_dtype=torch.float32, device=device)
    optimizer = data.draw(st.sampled_from(list(OPTIMIZERS)[share::4]))
    shadow = Shadow(tables, optimizer, in_backward=data.draw(st.booleans()))
    most = 150 if device.type == "cuda" else 5
    samples = [data.draw(st.integers(0, most)) for _ in features] if share % 2 else data.draw(st.integers(1, most))
    batch = draw_batch(tables, samples, padding=data.draw(st.integers(0, 2)))
    shadow.train(*batch, weighted=share < 2, batch_sizes=[[size] for size in samples] if share % 2 else None)
