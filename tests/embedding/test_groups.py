"""Parameter groups, momentum and initial state, beside torch's optimizers."""

import copy
import pickle

import pytest
import torch
from embedding_oracle import as_batch, same_bits, snapshot

from pullback import optim
from pullback.distributed import load_checkpoint, save_checkpoint
from pullback.nn import EmbeddingTables, Table


def three_tables(device="cpu"):
    torch.manual_seed(0)
    return EmbeddingTables({name: Table(3, 4) for name in "abc"}, device=device)


def step(tables, optimizer):
    """It reaches every row, so that torch's dense optimizers do the same."""
    tables(*as_batch(tables["a"].weight.device, [[0, 1], [2, 0]] * 3)).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "defaults", "changes"),
    [
        ("SGD", {}, {"lr": 0.3}),
        ("SGD", {}, {"weight_decay": 0.3}),
        ("SGD", {"dampening": 0.4}, {"momentum": 0.8}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5, "dampening": 0.2}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.1}),
        ("Adagrad", {"eps": 1e-6, "initial_accumulator_value": 0.7}, {"lr": 0.3}),
        ("AdamW", {"eps": 1e-3}, {"betas": (0.5, 0.6), "weight_decay": 0.0}),
    ],
    ids=str,
)
def test_groups_train_as_torchs_under_a_scheduler(device, name, defaults, changes):
    ours, theirs = three_tables(device), three_tables(device)
    theirs._plain_gradient = "dense"
    groups = [{"params": [theirs["b"].weight], **changes}, {"params": [theirs["a"].weight, theirs["c"].weight]}]
    optimizers = (
        getattr(optim, name)(ours, 0.1, **defaults, groups=[{"params": ["b"], **changes}]),
        getattr(torch.optim, name)(groups, 0.1, **defaults),
    )
    for tables, optimizer in zip((ours, theirs), optimizers, strict=True):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 0.5**n, lambda n: 1 + n])
        for _ in range(3):
            step(tables, optimizer)
            scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def grouped(tables, **options):
    groups = [{"params": tables["c"].parameters(), "lr": 0.5, "initial_accumulator_value": 2.0}, {"params": "a"}]
    return optim.RowWiseAdagrad(tables, 0.1, initial_accumulator_value=0.5, max_norm=3.0, groups=groups, **options)


def test_each_group_has_its_tables_and_its_first_state():
    optimizer = grouped(tables := three_tables())
    assert [group["params"] for group in optimizer.state_dict()["param_groups"]] == [["c"], ["a"], ["b"]]
    assert [
        group["params"][0] is tables[name].weight for group, name in zip(optimizer.param_groups, "cab", strict=True)
    ] == [True] * 3
    assert [optimizer.state[own]["sum"].tolist() for own in tables.parameters()] == [[0.5] * 3, [0.5] * 3, [2.0] * 3]


@pytest.mark.parametrize("way", ["state dict", "checkpoint", "pickle"])
def test_groups_resume(way, tmp_path):
    optimizer = grouped(tables := three_tables())
    step(tables, optimizer)
    optimizer.param_groups[1]["lr"] = 0.9
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps((tables, optimizer)))
    else:
        resumed = (other := three_tables()), grouped(other)
    if way == "state dict":
        for target, source in zip(resumed, (tables, optimizer), strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    if way == "checkpoint":
        save_checkpoint(tmp_path, 1, tables, {"optimizer": optimizer})
        load_checkpoint(tmp_path, resumed[0], {"optimizer": resumed[1]})
    for both in ((tables, optimizer), resumed):
        both[1].param_groups[2]["lr"] = 0.7
        step(*both)
    assert same_bits(snapshot(tables, optimizer), snapshot(*resumed))


def test_a_state_dict_of_other_groups_is_refused():
    saved = grouped(three_tables()).state_dict()
    for groups, message in (([], "a dict for each of this optimizer's groups"), ("ac", r"\[0\] must be for \['a'\]")):
        optimizer = optim.RowWiseAdagrad(three_tables(), groups=[{"params": name} for name in groups])
        with pytest.raises(RuntimeError, match=message):
            optimizer.load_state_dict(saved)
        assert not any(own["sum"].any() for own in optimizer.state.values())


def test_a_table_that_was_saved_frozen_starts_from_the_initial_state():
    (frozen := three_tables())["c"].requires_grad_(False)
    optimizer = grouped(tables := three_tables())
    step(tables, optimizer)
    optimizer.load_state_dict(grouped(frozen).state_dict())
    assert optimizer.state[tables["c"].weight]["sum"].tolist() == [2.0] * 3


def test_one_cycle_drives_the_momentum():
    optimizer = optim.SGD(three_tables(), momentum=0.5)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    assert optimizer._updater.groups.on_device[0, 3].item() == pytest.approx(0.95)


@pytest.mark.parametrize("name", ["momentum", "weight_decay"])
def test_a_setting_that_the_rule_lacks_is_refused_but_still_loads(name):
    optimizer = optim.SGD(three_tables(), lr=0.1)
    group = optimizer.param_groups[0]
    for change in (lambda: group.__setitem__(name, 0.9), lambda: group.update({"lr": 0.5, name: 0.9})):
        with pytest.raises(ValueError, match=f"{name} must be 0, because this optimizer was made without it"):
            change()
    assert group["lr"] == 0.1 and name not in group
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"lr": 0.2, name: 0.9}
    optimizer.load_state_dict(saved)
    assert (group["lr"], group[name]) == (0.2, 0.9)


ERRORS = {
    'groups must be a list of dicts that each have "params"': {"groups": {"a": {"lr": 0.1}}},
    r"groups\[0\] must hold tables among \['a', 'b', 'c'\], or their weights, but got 'd'": {
        "groups": [{"params": "d"}]
    },
    "but got another Tensor": {"groups": [{"params": [torch.ones(1)]}]},
    "its params are empty": {"groups": [{"params": []}]},
    "holds 'a' twice": {"groups": [{"params": "a"}, {"params": ["b", "a"]}]},
    r"but got \['learning_rate'\]": {"groups": [{"params": "a", "learning_rate": 0.1}]},
    r"but got \['max_norm'\]": {"groups": [{"params": "a", "max_norm": 0.1}]},
    "lr must be at least 0": {"groups": [{"params": "a", "lr": -1}]},
    "momentum must be at least 0": {"momentum": -1},
    "nesterov needs a momentum": {"nesterov": True},
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.SGD(three_tables(), **ERRORS[message])


def test_only_the_first_group_takes_a_limit():
    with pytest.raises(ValueError, match="max_norm holds for all tables"):
        grouped(three_tables()).param_groups[1]["max_norm"] = 1.0
