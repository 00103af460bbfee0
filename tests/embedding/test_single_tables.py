"""`Embedding`, `EmbeddingBag` and `padding_idx`, beside torch's modules."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from embedding_oracle import as_batch
from torch import nn
from torch.nn.utils import prune

import pullback
from pullback.nn import Embedding, EmbeddingBag, EmbeddingTables, Table

assert_close = torch.testing.assert_close


def pair_of(kind, device, *arguments, location="device", **options):
    """Ours, and torch's on the CPU. Both start from the same random numbers."""
    theirs = getattr(nn, kind.__name__)(*arguments, **options)
    ours = kind(*arguments, **options, device=device, location=location)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def moved(arguments, device):
    return [own if own is None else own.detach().to(device).requires_grad_(own.requires_grad) for own in arguments]


def check_training(ours, theirs, *arguments, is_fused=True):
    optimizers = (
        pullback.optim.SGD(ours, 0.5) if is_fused else torch.optim.SGD(ours.parameters(), 0.5),
        torch.optim.SGD(theirs.parameters(), 0.5),
    )
    given = moved(arguments, ours.weight.device), moved(arguments, "cpu")
    for _ in range(2):
        outs = ours(*given[0]), theirs(*given[1])
        assert_close(*outs, check_device=False)
        gradient = torch.randn_like(outs[1])
        for out, optimizer in zip(outs, optimizers, strict=True):
            optimizer.zero_grad()
            out.backward(gradient.to(out.device))
            optimizer.step()
    assert_close(ours.state_dict()["weight"].clone(), theirs.weight, check_device=False)
    assert_close(*([own.grad for own in both if own is not None] for both in given), check_device=False)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((0, 3), {}),
        ((2, 3, 4), {"padding_idx": 0}),
        ((9,), {"padding_idx": -2, "location": "host"}),
        ((4, 5), {"max_norm": 1.5, "norm_type": 1.0}),
        ((4, 5), {"scale_grad_by_freq": True}),
    ],
    ids=str,
)
def test_embedding_trains_as_torchs(device, shape, options):
    check_training(*pair_of(Embedding, device, 6, 5, **options), torch.randint(6, shape))


@pytest.mark.parametrize("sparse", [False, True])
def test_with_torchs_optimizer_the_gradient_is_as_sparse_as_asked(device, sparse):
    ours, theirs = pair_of(Embedding, device, 6, 5, padding_idx=1, sparse=sparse)
    check_training(ours, theirs, torch.randint(6, (3, 4), dtype=torch.int32).T, is_fused=False)
    assert ours.weight.grad.is_sparse == sparse


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_trains_as_torchs(device, mode, form, padding_idx):
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": form == "last offset"}
    ids = torch.tensor([[3, 5, 0, 0], [7, 0, 0, 0], [0, 0, 0, 0], [2, 2, 5, 1]])
    offsets = {"matrix": None, "offsets": torch.tensor([0, 3, 3, 5, 9]), "last offset": torch.tensor([0, 0, 7, 16])}[
        form
    ]
    ids = ids if offsets is None else ids.flatten()
    weights = torch.randn(ids.shape, requires_grad=True) if mode == "sum" else None
    check_training(*pair_of(EmbeddingBag, device, 8, 6, **options), ids, offsets, weights)


def test_of_equal_maxima_the_first_gets_the_gradient(device):
    ours, theirs = pair_of(EmbeddingBag, device, 8, 3, mode="max")
    for own in (ours, theirs):
        nn.init.zeros_(own.weight)
    check_training(ours, theirs, torch.tensor([[4, 2, 6], [1, 1, 0]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_without_ids_give_zeros(device, mode):
    bag, nothing = EmbeddingBag(8, 3, mode=mode, device=device), torch.zeros(0, dtype=torch.int64, device=device)
    for out, count in (
        (bag(nothing, nothing.new_zeros(2)), 2),
        (bag(nothing.view(3, 0)), 3),
        (bag(nothing.view(0, 4)), 0),
    ):
        assert torch.equal(out.cpu(), torch.zeros(count, 3))
        out.sum().backward()
    assert not bag.weight.grad.any()


@pytest.mark.parametrize(("mode", "expected"), [("sum", [0, 1, 1, 0]), ("mean", [0, 0.5, 0.5, 0])])
def test_a_bags_gradient_is_scaled_by_frequency(device, mode, expected):
    bag = EmbeddingBag(4, 1, mode=mode, scale_grad_by_freq=True, padding_idx=3, device=device)
    out = bag(ids := torch.tensor([[1, 1, 3], [1, 2, 3]], device=device))
    assert_close(out, nn.functional.embedding_bag(ids, bag.weight, mode=mode, padding_idx=3))
    out.sum().backward()
    assert_close(bag.weight.grad[:, 0].cpu(), torch.tensor(expected).float())


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_jagged_ids(device, kind):
    ours, theirs = pair_of(kind, device, 8, 3)
    ids = torch.nested.nested_tensor([torch.tensor([1, 2, 3]), torch.tensor([7])], layout=torch.jagged)
    out = ours(given := ids.to(device))
    assert_close(list(out.unbind()), list(theirs(ids).unbind()), check_device=False)
    assert kind is EmbeddingBag or out.shape[:2] == given.shape


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_it_passes_for_torchs_module(kind):
    torch.manual_seed(3)
    ours = kind(7, 4, padding_idx=-1)
    torch.manual_seed(3)
    theirs = getattr(nn, kind.__name__)(7, 4, padding_idx=-1)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    pretrained = kind.from_pretrained(values := torch.randn(4, 7).T, padding_idx=0)
    assert torch.equal(pretrained.weight, values) and not pretrained.weight.requires_grad
    assert torch.equal(pretrained(torch.tensor([[2]])).flatten(), values[2])


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))], ids=["copy", "pickle"])
def test_a_copy_trains_its_own_weight_and_a_dropped_module_is_freed(copied):
    module = Embedding(5, 3, location="host")
    optimizer, before = pullback.optim.SGD(module, 1.0), module.weight.clone()
    other, other_optimizer = copied((module, optimizer))
    other(torch.tensor([2])).sum().backward()
    other_optimizer.step()
    assert torch.equal(module.weight, before) and torch.equal(other.weight[2], before[2] - 1)
    gc.disable()
    try:
        weight = weakref.ref((module := Embedding(5, 3, location="host")).weight)
        module(torch.tensor([2]))
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_changed_attributes_are_followed_or_refused():
    bag, ids = EmbeddingBag(4, 2, mode="sum"), torch.tensor([[0, 5]])
    bag.weight, bag.mode, bag.padding_idx = nn.Parameter(torch.randn(6, 2)), "mean", 0
    assert_close(bag(ids)[0], bag.weight[5])
    old, bag.padding_idx = pullback.optim.SGD(bag), None
    with pytest.raises(RuntimeError, match="make a new optimizer"):
        bag(ids)
    new = pullback.optim.SGD(bag)
    assert_close(bag(ids)[0], bag.weight[[0, 5]].mean(0))
    with pytest.raises(RuntimeError, match="another optimizer"):
        old.step()
    new.step()


class SASRec(nn.Module):
    def __init__(self, embedding, is_tied):
        super().__init__()
        self.items, self.positions, self.is_tied = embedding(12, 8, padding_idx=0), nn.Embedding(5, 8), is_tied
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.xavier_normal_(module.weight.data)

    def forward(self, history, positives, negatives):
        hidden = self.items(history)
        hidden *= 8**0.5
        hidden += self.positions.weight
        hidden = self.layer(hidden, torch.ones(5, 5, dtype=torch.bool, device=hidden.device).triu(1))
        if self.is_tied:
            return nn.functional.cross_entropy((hidden @ self.items.weight.T).mT, positives, ignore_index=0)
        margins = (hidden * (self.items(positives) - self.items(negatives))).sum(-1)
        return -nn.functional.logsigmoid(margins[positives != 0]).mean()


@pytest.mark.parametrize(("is_tied", "is_compiled"), [(False, False), (True, False), (True, True)])
def test_a_sasrec_moves_by_changing_its_table_and_that_tables_optimizer(device, is_tied, is_compiled, fresh_compiler):
    theirs, ours = SASRec(nn.Embedding, is_tied).to(device), SASRec(Embedding, is_tied).to(device)
    ours.load_state_dict(theirs.state_dict())
    optimizers = [
        [torch.optim.Adagrad(theirs.parameters(), 0.05, eps=1e-3)],
        [torch.optim.Adagrad(ours.parameters(), 0.05, eps=1e-3), pullback.optim.Adagrad(ours.items, 0.05, eps=1e-3)],
    ]
    models = theirs, torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    for _ in range(3):
        batch = torch.randint(12, (3, 2, 5), device=device)
        for model, its_optimizers in zip(models, optimizers, strict=True):
            model.zero_grad()
            model(*batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in its_optimizers:
                optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_bag_compiles_and_exports_for_any_number_of_ids(mode, fresh_compiler):
    ours, theirs = pair_of(EmbeddingBag, "cpu", 9, 4, mode=mode, padding_idx=0)
    example, any_size = (torch.randint(9, (7,)), torch.tensor([0, 2, 6])), torch.export.Dim.DYNAMIC
    exported = torch.export.export(ours, example, dynamic_shapes=({0: torch.export.Dim("ids")}, {0: any_size})).module()
    for program in (exported, torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)):
        for count in (7, 30):
            given = torch.randint(9, (count,)), torch.tensor([0, 1, 4, 4])
            assert_close(program(*given), theirs(*given))


def test_the_padding_row_is_read_but_no_derivative_reaches_it():
    results, ids = [], torch.tensor([0, 1, 0, 2])
    for module in pair_of(Embedding, "cpu", 3, 2, padding_idx=0):
        nn.init.constant_(module.weight, 2)
        factor = torch.ones(4, 2, requires_grad=True)
        (gradient,) = torch.autograd.grad((module(ids) ** 2 * factor).sum(), module.weight, create_graph=True)
        results.append((gradient, *torch.autograd.grad((gradient + 1).square().sum(), (factor, module.weight))))
    assert_close(*results)


def test_a_tables_padding_is_left_out_of_its_mean_and_of_its_update(device):
    specs = {"padded": Table(8, 4, "mean", padding_idx=0), "plain": Table(8, 4, "mean")}
    tables = EmbeddingTables(specs, device=device, bad_ids="skip")
    assert not tables["padded"].weight[0].any()
    nn.init.normal_(tables["padded"].weight)
    padded, plain = (own.detach().clone() for own in tables.parameters())
    optimizer = pullback.optim.AdamW(tables, weight_decay=0.5)
    ids, offsets = as_batch(device, [[3, 5, 0, 0], [7, 0, 0, 0], [0], [0, 1], [-1, 2], []])
    out = tables(ids, offsets, weights := torch.ones(len(ids), device=device, requires_grad=True))
    assert_close(out[:, :4], torch.stack([padded[[3, 5]].mean(0), padded[7], 0 * padded[0]]))
    assert_close(out[:, 4:], torch.stack([plain[:2].mean(0), plain[2] / 2, 0 * plain[0]]))
    out.sum().backward()
    optimizer.step()
    assert_close(weights.grad[:5], torch.stack([*padded[[3, 5]].sum(1) / 2, *0 * padded[0, :2], padded[7].sum()]))
    assert (tables["padded"].weight != padded).any(1).nonzero().flatten().tolist() == [3, 5, 7]
    assert (tables["plain"].weight != plain).any(1).nonzero().flatten().tolist() == [0, 1, 2]


def test_a_bad_id_is_reported_whatever_the_mode(device):
    for module in (Embedding(4, 2, max_norm=1.0, device=device), EmbeddingBag(4, 2, mode="max", device=device)):
        with pytest.raises(IndexError, match="must be 0 to 3"):
            module(torch.tensor([[1, 4]], device=device))
            module.check_lookups()


def test_explain_renormalises_no_row():
    module = Embedding(4, 8, max_norm=0.1)
    before = module.weight.clone()
    assert pullback.explain(module, torch.tensor([1])) and torch.equal(module.weight, before)


IDS = torch.tensor([1, 2])
ERRORS = {
    "padding_idx must be -4 to 3": lambda: Embedding(4, 2, padding_idx=4),
    "padding_idx must be an int": lambda: Table(4, 2, padding_idx=0.0),
    'location must be "device" or "host"': lambda: Table(4, 2, location="cpu"),
    "mode must be": lambda: EmbeddingBag(4, 2, mode="min"),
    r"_weight must have shape \[4, 2\]": lambda: Embedding(4, 2, _weight=torch.zeros(2, 4)),
    "input must be a tensor": lambda: Embedding(4, 2)([1]),
    "input must be int32 or int64": lambda: Embedding(4, 2)(IDS.float()),
    "input must be on the weight's device": lambda: Embedding(4, 2)(IDS.to("meta")),
    r"has shape \[2\] without offsets": lambda: EmbeddingBag(4, 2)(IDS),
    r"has shape \[1, 2\] with offsets": lambda: EmbeddingBag(4, 2)(IDS[None], IDS),
    "offsets must be flat": lambda: EmbeddingBag(4, 2)(IDS, IDS[None]),
    "offsets must not fall": lambda: EmbeddingBag(4, 2, mode="max")(IDS, torch.tensor([0, 3])),
    "first offset must be 0": lambda: EmbeddingBag(4, 2)(IDS, torch.tensor([1, 2])),
    "per_sample_weights must have the shape of input": lambda: EmbeddingBag(4, 2)(IDS[None], None, IDS.float()),
    "per_sample_weights must be None": lambda: EmbeddingBag(4, 2, mode="max")(IDS[None], None, IDS[None].float()),
    "but got torch.nn.modules.sparse.Embedding": lambda: pullback.optim.SGD(nn.Embedding(4, 2)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_pruned_table_is_refused_by_our_optimizers(device, in_backward):
    table = Embedding(10, 8, device=device)
    optimizer = pullback.optim.SGD(table, 0.1, in_backward=in_backward)
    before = prune.l1_unstructured(table, "weight", 0.3).weight_orig.clone()
    with pytest.raises(ValueError, match="as under pruning"):
        table(torch.tensor([1, 2], device=device)).sum().backward()
        optimizer.step()
    assert torch.equal(table.weight_orig, before)
    with pytest.raises(ValueError, match="as under pruning"):
        pullback.optim.SGD(table, 0.1)
