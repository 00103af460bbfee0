import pytest
import torch

from pullback import optim
from pullback.nn import EmbeddingTables, Table
from pullback.runtime.plan import SHAPES_BEFORE_SYMBOLS

ONE = {"a": Table(3, 4)}
IDS, OFFSETS = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3])


def tables():
    return EmbeddingTables({"a": Table(3, 4), "b": Table(3, 2)})


def with_weight(values):
    module = tables()
    module["b"].weight.data = values
    return module


def tied():
    module = EmbeddingTables({"a": Table(3, 4), "b": Table(3, 4)})
    module["b"].weight = module["a"].weight
    return module


CASES = {
    "rows must be 1 to": lambda: Table(0, 4),
    "rows must be an int": lambda: Table(1e6, 4),
    "dim must be 1 to 4096": lambda: Table(3, 4097),
    "pooling must be": lambda: Table(3, 4, "max"),
    "frozen must be a bool": lambda: Table(3, 4, frozen="no"),
    "tables must be a dict": lambda: EmbeddingTables([Table(3, 4)]),
    "at least one Table": lambda: EmbeddingTables({}),
    r"tables\['a'\] must be a Table": lambda: EmbeddingTables({"a": (3, 4)}),
    "has no dot": lambda: EmbeddingTables({"a.b": Table(3, 4)}),
    "cannot be named 'type'": lambda: EmbeddingTables({"type": Table(3, 4)}),
    "features must name tables": lambda: EmbeddingTables(ONE, ["b"]),
    "features must be a list": lambda: EmbeddingTables(ONE, "a"),
    "every table must have that pooling": lambda: EmbeddingTables(ONE | {"b": Table(3, 4, "none")}),
    "output_dtype must be float16": lambda: EmbeddingTables(ONE, output_dtype=torch.int8),
    "bad_ids must be": lambda: EmbeddingTables(ONE, bad_ids="clamp"),
    "no table 'c'": lambda: tables()["c"],
    "ids must be a tensor": lambda: tables()([0], OFFSETS),
    "ids must be int32 or int64": lambda: tables()(IDS.float(), OFFSETS),
    "ids must be flat": lambda: tables()(IDS[None], OFFSETS),
    "offsets must be on the tables' device": lambda: tables()(IDS, OFFSETS.to("meta")),
    r"offsets must have 2 \* B \+ 1 entries": lambda: tables()(IDS, OFFSETS[:2]),
    "but has 0": lambda: tables()(IDS, OFFSETS[:0]),
    r"lengths must have 2 \* B entries": lambda: tables()(IDS, lengths=OFFSETS),
    "bag 1 has a negative length": lambda: tables()(IDS, lengths=torch.tensor([2, -1])),
    "got neither": lambda: tables()(IDS),
    "got both": lambda: tables()(IDS, OFFSETS, lengths=OFFSETS.diff()),
    "weights must have one entry for each of 3": lambda: tables()(IDS, OFFSETS, torch.ones(2)),
    "weights must be float16": lambda: tables()(IDS, OFFSETS, IDS),
    "4 entries to fit batch_sizes": lambda: tables()(IDS, OFFSETS, batch_sizes=[1, 2]),
    "equally long": lambda: tables()(IDS, OFFSETS, batch_sizes=[[1, 0], [1]]),
    "must not be negative": lambda: tables()(IDS, OFFSETS, batch_sizes=[3, -1]),
    r"table 'b' must be a contiguous \[3, 2\]": lambda: with_weight(torch.ones(2, 2))(IDS, OFFSETS),
    "share memory": lambda: tied()(IDS, OFFSETS),
    "all tables or none must be float64": lambda: with_weight(torch.ones(3, 2).double())(IDS, OFFSETS),
    "tables must be a pullback.nn.EmbeddingTables": lambda: optim.SGD(tables().parameters()),
    "lr must be at least 0": lambda: optim.SGD(tables(), -1),
    "betas must be two numbers": lambda: optim.Adam(tables(), betas=(0.9, 1)),
    "max_norm must be above 0": lambda: optim.SGD(tables(), max_norm=0),
    "takes the settings": lambda: optim.SGD(tables(), eps=0.9),
    "rule must be one of": lambda: optim.FusedOptimizer(tables(), "lion"),
    "lr must be finite": lambda: optim.SGD(tables()).param_groups[0].update(lr=float("nan")),
    "serves one EmbeddingTables": lambda: optim.SGD(tables()).add_param_group({"params": [torch.ones(1)]}),
    "no built-in rule has": lambda: optim.register_rule("adam", None, None),
    "kernel must be a triton.jit": lambda: optim.register_rule("mine", print, print),
}


@pytest.mark.parametrize("message", CASES)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError, KeyError, NotImplementedError), match=message):
        CASES[message]()


def replacing(values):
    def change(module, ids, offsets, weights):
        module["b"].weight.data = values(module["b"].weight.data, module["a"].weight.data)
        return {}

    return change


# Each changes a good call, and returns the arguments that it replaces.
FAULTS = {
    "ids of floats": lambda module, ids, offsets, weights: {"ids": ids.float()},
    "ids in a list": lambda module, ids, offsets, weights: {"ids": ids.tolist()},
    "ids of two axes": lambda module, ids, offsets, weights: {"ids": ids[None]},
    "sparse ids": lambda module, ids, offsets, weights: {"ids": ids.to_sparse()},
    "an offset too few": lambda module, ids, offsets, weights: {"offsets": offsets[:-1]},
    "no offsets": lambda module, ids, offsets, weights: {"offsets": offsets[:0]},
    "offsets elsewhere": lambda module, ids, offsets, weights: {"offsets": offsets.to("meta")},
    "neither": lambda module, ids, offsets, weights: {"offsets": None},
    "both": lambda module, ids, offsets, weights: {"lengths": offsets.diff()},
    "a weight too few": lambda module, ids, offsets, weights: {"weights": weights[:-1]},
    "a number for weights": lambda module, ids, offsets, weights: {"weights": 2.0},
    "a table of fewer rows": replacing(lambda own, other: own[:2]),
    "a table of another shape": replacing(lambda own, other: own.view(2, 3)),
    "a table with gaps": replacing(lambda own, other: own.view(2, 3).T),
    "a table of integers": replacing(lambda own, other: own.view(torch.int32)),
    "a table inside another": replacing(lambda own, other: other.view(6, 2)[:3]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_warm_call_raises_what_a_cold_one_does(device, fault):
    def good(samples):
        ids = torch.zeros(samples + 3, dtype=torch.int64, device=device)
        return {
            "ids": ids,
            "offsets": torch.zeros(2 * samples + 1, dtype=ids.dtype, device=device),
            "weights": ids.float(),
        }

    errors = []
    for calls in (0, SHAPES_BEFORE_SYMBOLS + 2):
        module = tables().to(device).requires_grad_(False)
        for samples in range(calls):
            module(**good(2 + samples))
        with pytest.raises((TypeError, ValueError)) as raised:
            module(**good(4) | FAULTS[fault](module, **good(4)))
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
