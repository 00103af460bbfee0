"""Cases with known answers, most of which have broken other libraries."""

import math

import pytest
import torch
from embedding_oracle import as_batch, attach, draw_batch, holding, same_bits, snapshot

import pullback
from pullback.nn import EmbeddingTables, Table


def test_width_one(device):
    assert holding(device, [[1], [2], [3]])(*as_batch(device, [[0, 2]])).tolist() == [[4]]


@pytest.mark.parametrize("width", [1280, 4096])
def test_wide_rows(device, width):
    tables = holding(device, torch.ones(2, width))
    pullback.optim.RowWiseAdagrad(tables, lr=0.5, in_backward=True)
    out = tables(*as_batch(device, [[0]]))
    assert out.tolist() == [[1] * width]
    out.sum().backward()
    torch.testing.assert_close(tables["t"].weight.cpu(), torch.tensor([[0.5] * width, [1] * width]))


@pytest.mark.parametrize(
    ("options", "total", "row"),
    [
        ({}, 2, [0.858579, 2, 3, 3.858579]),
        ({"weight_decay": 0.5}, 6.375, [0.900985, 1.960394, 2.940591, 3.841577]),
        ({"weight_decay": 0.5, "decoupled_weight_decay": True}, 2, [0.808579, 1.9, 2.85, 3.658579]),
    ],
)
def test_fbgemms_answer(device, options, total, row):
    tables = holding(device, [[1, 2, 3, 4]])
    optimizer = pullback.optim.RowWiseAdagrad(tables, lr=0.1, **{"in_backward": True} | options)
    tables(*as_batch(device, [[0], [0]])).backward(torch.tensor([[1.0, 0, 1, 0], [1, 0, -1, 2]], device=device))
    assert optimizer.state_dict()["state"]["t"]["sum"].item() == pytest.approx(total)
    assert tables["t"].weight[0].tolist() == pytest.approx(row, abs=1e-6)


def test_accumulation_is_one_step(device):
    tables = holding(device, [[2] * 4])
    optimizer = pullback.optim.RowWiseAdagrad(tables, lr=1, in_backward=False)
    for _ in range(2):
        tables(*as_batch(device, [[0]])).sum().backward()
    optimizer.step()
    assert optimizer.state[tables["t"].weight]["sum"].item() == 4
    assert tables["t"].weight[0].tolist() == pytest.approx([1] * 4)


def test_order_of_a_batch_size_per_feature(device):
    tables = EmbeddingTables({"a": Table(3, 1), "b": Table(3, 1)}, device=device)
    tables.load_state_dict({f"{name}.weight": torch.arange(3.0)[:, None] + 10 * t for t, name in enumerate("ab")})
    out = tables(*as_batch(device, [[0], [1], [2]] * 2), batch_sizes=[[2, 1], [1, 2]])
    assert out.tolist() == [0, 1, 10, 2, 11, 12]


def test_frozen_table_keeps_its_bits(device):
    tables = EmbeddingTables({"a": Table(3, 4), "b": Table(3, 4), "c": Table(3, 4, frozen=True)}, device=device)
    optimizer = attach(tables, "row-wise-l2", in_backward=True)
    batch = as_batch(device, [[0, 1]] * 3)
    assert not optimizer.state[tables["c"].weight]
    tables(*batch).sum().backward()
    tables["a"].requires_grad_(False)
    before = snapshot(tables, optimizer)
    tables(*batch).sum().backward()
    kept = [torch.equal(*pair) for pair in zip(before, snapshot(tables, optimizer), strict=True)]
    assert kept == [True, False, True, True, False, False]

    assert not tables.requires_grad_(False)(*batch).requires_grad
    tables["c"].requires_grad_()
    tables(*batch).sum().backward()
    assert optimizer.state[tables["c"].weight]["sum"].bool().tolist() == [True, True, False]


def test_forwards_without_grad_are_no_steps(device):
    tables, batch = holding(device, [[1] * 4]), as_batch(device, [[0]])
    optimizer = pullback.optim.Adam(tables, lr=0.25, in_backward=True)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            tables(*batch)
    tables(*batch).sum().backward()
    assert optimizer.state_dict()["step"] == 1
    assert tables["t"].weight[0].tolist() == pytest.approx([0.75] * 4, abs=1e-6)


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("bad", [9, 4, -1, 2**32 + 1])
def test_bad_id_raises_and_touches_no_row(device, pooling, bad):
    tables = holding(device, [[1], [2], [3], [4]], pooling)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    (ids, offsets), good = as_batch(device, [[bad, 2]]), as_batch(device, [[0]])
    with pytest.raises(IndexError, match=f"table 't' must be 0 to 3, but feature 0 has id {bad}\\."):
        tables(ids, offsets).sum().backward()
        torch.get_device_module(device).synchronize()
        tables(*good)
    assert ids.tolist() == [bad, 2]
    assert tables["t"].weight.flatten().tolist() == [1, 2, 3, 4]
    assert tables(*good).item() == 1
    tables.check_lookups()


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_bad_ids_skipped_and_counted(device, pooling):
    specs = {"t": Table(4, 1, pooling), "u": Table(1, 1, pooling), "v": Table(1, 1, pooling)}
    tables = EmbeddingTables(specs, device=device, bad_ids="skip")
    tables.load_state_dict({"t.weight": torch.arange(1.0, 5)[:, None], "u.weight": torch.ones(1, 1)}, strict=False)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    weights = torch.tensor([math.nan, 1, math.inf, 1], device=device, requires_grad=True)
    out = tables(*as_batch(device, [[9, 2], [-1, 1], []]), weights)
    out.sum().backward()
    assert out.sum().item() == 3
    assert weights.grad.tolist() == [0, 3, 0, 0]
    assert tables["t"].weight.flatten().tolist() == [1, 2, 2, 4]
    assert tables.skipped_ids() == {"t": 1, "u": 2, "v": 0}


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("offsets", [[0, 3, 1, 3, 4], [0, 1, 2, 3, 5], [-1, 1, 2, 3, 4], [0, 1, 2**32 + 2, 3, 4]])
def test_bad_offsets_raise_and_change_nothing(device, pooling, offsets):
    tables = holding(device, torch.randn(4, 4), pooling, features=["t", "t"])
    optimizer = attach(tables, "adam", in_backward=True)
    before, weights = snapshot(tables, optimizer), torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"offsets must not fall.*offsets\[\d\]"):
        tables(torch.arange(4, device=device), torch.tensor(offsets, device=device), weights).sum().backward()
        tables.check_lookups()
    assert same_bits(before, snapshot(tables, optimizer))


def test_bad_offsets_give_no_sparse_gradient(kernel_device):
    tables = holding(kernel_device, torch.randn(4, 4))
    tables(*(torch.tensor(x, device=kernel_device) for x in ([0, 1, 2], [0, 2, 1, 3]))).sum().backward()
    assert tables["t"].weight.grad._nnz() == 0
    with pytest.raises(ValueError, match=r"offsets\[1\] and offsets\[2\]"):
        tables.check_lookups()


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_ids_outside_the_offsets_are_ignored(device, pooling):
    tables = holding(device, [[1], [2], [3], [4]], pooling)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    out = tables(*(torch.tensor(x, device=device) for x in ([0, 1, 3, 99], [1, 2])))
    out.sum().backward()
    tables.check_lookups()
    assert out.flatten().tolist() == ([0, 2, 0, 0] if pooling == "none" else [2])
    assert tables["t"].weight.flatten().tolist() == [1, 1, 3, 4]


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("fused", [True, False])
def test_empty_batches(device, pooling, fused):
    tables = holding(device, torch.randn(3, 4), pooling, features=["t", "t"])
    optimizer = attach(tables if fused else holding(device, [[1]]), "adam", in_backward=True)
    before = snapshot(tables, optimizer)
    for samples, padding in ((0, 0), (0, 2), (3, 0), (3, 2)):
        weights = torch.ones(padding, device=device, requires_grad=True)
        out = tables(*draw_batch(tables, samples, longest=0, padding=padding), weights)
        out.sum().backward()
        assert out.shape == ((padding, 4) if pooling == "none" else (samples, 8))
        assert not out.any() and not weights.grad.any()
        assert fused or not tables["t"].weight.grad.to_dense().any()
    assert same_bits(before, snapshot(tables, optimizer))


@pytest.mark.parametrize("optimizer", ["lamb", "partial-lamb", "lars"])
def test_zero_norms(device, optimizer):
    tables = holding(device, [[0] * 3, [0] * 3, [1] * 3])
    attach(tables, optimizer, weight_decay=0, in_backward=True)
    tables(*as_batch(device, [[0], [1], [2]])).backward(torch.tensor([[0.0] * 3, [1] * 3, [0] * 3], device=device))
    moved = 0 if optimizer == "lars" else -0.1
    assert tables["t"].weight[:, 0].tolist() == pytest.approx([0, moved, 1], abs=1e-3)


def test_nan_stays_in_its_own_row(device):
    tables = holding(device, torch.ones(3, 4), dtype=torch.float16)
    pullback.optim.SGD(tables, lr=1, max_gradient=2, in_backward=True)
    weights = torch.tensor([1.0] * 7 + [math.nan] + [1] * 2, device=device)
    gradient = torch.tensor([1, 1, math.nan], device=device, dtype=torch.float16)[:, None].expand(3, 4)
    tables(*as_batch(device, [[0] * 7, [1], [2, 2]]), weights).backward(gradient)
    assert tables["t"].weight[0].tolist() == [-6] * 4
    assert tables["t"].weight[1:].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(torch.float16, 1, 2**-10), (torch.float16, -(2**-20), -(2**-24)), (torch.bfloat16, -1, -(2**-7))],
)
def test_stochastic_rounding_is_unbiased(device, dtype, start, spacing):
    tables = holding(device, torch.full((9, 512), start), dtype=dtype, output_dtype=torch.float32)
    pullback.optim.SGD(tables, lr=1, in_backward=True)
    batch, gradient = as_batch(device, [list(range(8)), [8]]), torch.tensor([[-spacing / 4], [0]], device=device)
    moves = []
    for _ in range(2):
        before = tables["t"].weight.detach().double()
        tables(*batch).backward(gradient.expand(2, 512))
        moves.append((tables["t"].weight.detach().double() - before) / spacing)
    first, second = moves
    assert first.unique().tolist() == [0, 1]
    assert not first[8].any()
    sigma = math.sqrt(3 / 16 / 4096)
    assert first[:8].mean().item() == pytest.approx(1 / 4, abs=5 * sigma)
    for other in (second[:8], first[:8].roll(1, 0), first[:8].roll(1, 1)):
        assert (first[:8] * other).mean().item() == pytest.approx(1 / 16, abs=5 * sigma)


def test_rounding_to_nearest(device):
    tables = holding(device, torch.ones(1, 64), dtype=torch.float16)
    pullback.optim.SGD(tables, lr=2**-13, stochastic_rounding=False, in_backward=True)
    tables(*as_batch(device, [[0]])).sum().backward()
    assert (tables["t"].weight == 1).all()
