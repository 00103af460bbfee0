"""Saving, loading, copying and moving."""

import copy
import gc
import io
import weakref

import pytest
import torch
from embedding_oracle import attach, draw_batch, same_bits, snapshot

from pullback.nn import EmbeddingTables, Table


def build(device, optimizer="partial-adam", rows=6, **options):
    specs = {"a": Table(5, 8), "frozen": Table(2, 8, frozen=True), "b": Table(rows, 8)}
    tables = EmbeddingTables(specs, dtype=torch.float16, device=device)
    return tables, attach(tables, optimizer, **{"in_backward": True} | options)


def train(tables, batch):
    tables(*batch).float().sin().sum().backward()


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu" if weights_only else None, weights_only=weights_only)


def test_resumed_run_equals_the_uninterrupted_one(device):
    tables, optimizer = build(device)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    first, second = (draw_batch(tables, 3) for _ in range(2))
    train(tables, first)
    optimizer.step()
    scheduler.step()
    saved = through_a_file([tables.state_dict(), optimizer.state_dict()])
    train(tables, second)

    resumed = build(device, lr=7)
    for owner, state in zip(resumed, saved, strict=True):
        owner.load_state_dict(state)
    train(resumed[0], second)
    assert same_bits(snapshot(tables, optimizer), snapshot(*resumed))


def test_format_version_1():
    """What users have stored must keep loading, so this is never edited: a new format gets a test of its own."""
    tables = EmbeddingTables({"t": Table(1, 2)})
    optimizer = attach(tables, "row-wise", in_backward=True)
    weights = {"format_version": torch.tensor(1), "t.weight": torch.tensor([[1.0, 2]])}
    settings = {"lr": 0.5, "eps": 0.0, "weight_decay": 0.0, "max_gradient": None, "max_norm": None}
    state = {
        "format_version": 1,
        "rule": "row_wise_adagrad",
        "state": {"t": {"sum": torch.tensor([3.0])}},
        "param_groups": [{**settings, "params": ["t"]}],
        "step": torch.tensor(4),
        "seed": torch.tensor([5, 6]),
    }
    tables.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert list(tables.state_dict()) == list(weights)
    assert optimizer.state_dict().keys() == state.keys()
    tables(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
    assert tables["t"].weight.tolist() == [[0.75, 1.75]]
    assert optimizer.state_dict()["step"] == 5


def test_loads_a_module_dict_of_embedding_bags():
    plain = torch.nn.ModuleDict({"a": torch.nn.EmbeddingBag(3, 4)})
    model = torch.nn.Sequential(EmbeddingTables({"a": Table(3, 4)}))
    model.load_state_dict(torch.nn.Sequential(plain).state_dict())
    assert torch.equal(model[0]["a"].weight, plain["a"].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update({"b.weight": torch.ones(7, 8)}), r"b.weight must have shape \[6, 8\], but has \[7, 8\]"),
        (lambda s: s.update({"b.weight": [1.0]}), "b.weight must be a dense tensor"),
        (lambda s: s.update({"b.weight": torch.ones(6, 8, dtype=torch.int8)}), "must hold floats"),
        (lambda s: s.update(format_version=torch.tensor(2)), "format_version is 2"),
        (lambda s: s.pop("b.weight"), r"lacks \['b.weight'\]"),
        (lambda s: s.update({"c.weight": torch.ones(1)}), r"unexpected \['c.weight'\]"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(change, message):
    (tables, optimizer), saved = build("cpu"), build("cpu")[0].state_dict()
    before = snapshot(tables, optimizer)
    change(saved)
    with pytest.raises(RuntimeError, match=message):
        tables.load_state_dict(saved)
    assert same_bits(before, snapshot(tables, optimizer))


def test_a_wrong_shape_changes_no_table_inside_a_model():
    (tables, optimizer), other = build("cpu"), build("cpu", rows=7)[0]
    before = snapshot(tables, optimizer)
    with pytest.raises(RuntimeError, match=r"0\.b\.weight must have shape"):
        torch.nn.Sequential(tables).load_state_dict(torch.nn.Sequential(other).state_dict())
    assert same_bits(before, snapshot(tables, optimizer))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["state"]["b"].update(exp_avg_sq=torch.ones(6, 8)), "'exp_avg_sq' of table 'b' must have shape"),
        (lambda s: s["state"]["b"].pop("exp_avg"), r"table 'b' lacks \['exp_avg'\]"),
        (lambda s: s["state"].pop("b"), r"lacks \['b'\]"),
        (lambda s: s.update(rule="lamb"), "rule 'lamb'"),
        (lambda s: s.update(format_version=2), "format_version is 2"),
        (lambda s: s.pop("format_version"), "not from an optimizer of pullback"),
        (lambda s: s.update(step=3), "step must be a dense tensor"),
        (lambda s: s["param_groups"][0].update(betas=0.5), "betas must be 2 numbers"),
        (lambda s: s["param_groups"][0].pop("eps"), r"param_groups\[0\] must hold"),
    ],
)
def test_optimizer_state_that_does_not_fit_changes_nothing(change, message):
    (tables, optimizer), (other, its_optimizer) = build("cpu"), build("cpu", lr=3)
    train(other, draw_batch(other, 3))
    before, saved = snapshot(tables, optimizer), its_optimizer.state_dict()
    change(saved)
    with pytest.raises(RuntimeError, match=message):
        optimizer.load_state_dict(saved)
    assert same_bits(before, snapshot(tables, optimizer))
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: through_a_file(value, weights_only=False)])
def test_copies_are_independent(device, duplicate):
    original = build(device)
    batch = draw_batch(original[0], 2)
    train(original[0], batch)
    twin, before = duplicate(original), snapshot(*original)
    twin[1].param_groups[0]["lr"] = 0.5
    train(twin[0], batch)
    assert same_bits(before, snapshot(*original))
    original[1].param_groups[0]["lr"] = 0.5
    train(original[0], batch)
    assert same_bits(snapshot(*twin), snapshot(*original))

    alone = duplicate(original[0])
    train(alone, batch)
    assert alone["a"].weight.grad.is_sparse


def test_state_stays_fp32_and_follows_the_tables(device):
    tables, optimizer = build("cpu")
    tables.to(device, torch.bfloat16)
    train(tables, draw_batch(tables, 3))
    for state in optimizer.state_dict()["state"]["a"].values():
        assert (state.dtype, state.device.type) == (torch.float32, device.type)
        assert state.any()


def test_built_on_meta_then_assigned(device):
    source = EmbeddingTables({"a": Table(5, 8)}, device=device)
    with torch.device("meta"):
        tables = EmbeddingTables({"a": Table(5, 8)})
    with pytest.raises(ValueError, match="on meta"):
        attach(tables, "sgd", in_backward=True)
    tables.load_state_dict(source.state_dict(), assign=True)
    batch = draw_batch(source, 3)
    assert torch.equal(tables(*batch), source(*batch))


def test_tables_are_freed_without_the_cycle_collector(device):
    build(device)  # the first optimizer imports modules, whose tracebacks keep its frames
    gc.disable()
    try:
        tables, optimizer = build(device)
        out, weight = tables(*draw_batch(tables, 2)), weakref.ref(tables["a"].weight)
        del tables, optimizer
        out.sum().backward()
        del out
        assert weight() is None
    finally:
        gc.enable()
