"""Gradient penalties and `torch.func` through a module's own tables, wherever their gradient goes."""

import pytest
import torch
import torch.nn.functional as F
from embedding_oracle import as_batch, holding
from torch.func import functional_call, grad, vmap

import pullback

pytestmark = pytest.mark.real_plans  # the other modes install hooks that `torch.func` refuses

BAGS = [[0, 2, 2], [1]]  # row 3 is never read


def plain(table, ids, offsets, weights):
    vectors = F.embedding(ids, table) * weights[:, None]
    return torch.stack([part.sum(0) for part in vectors.split([len(bag) for bag in BAGS])])


def penalised(look_up, weights, of):
    weights = weights.detach().requires_grad_()
    out = look_up(weights)
    score = out.tanh().sum()
    (gradient,) = torch.autograd.grad(score, weights if of == "weights" else out, create_graph=True)
    (score + gradient.square().sum()).backward()
    return weights.grad


def through_func(look_up, weights, of):
    weights = weights.detach().requires_grad_()
    vmap(grad(lambda own: look_up(own).tanh().sum()))(torch.stack((weights, weights / 2))).square().sum().backward()
    return weights.grad


def setting(device):
    values = torch.randn(4, 4) / 2
    return holding(device, values), values.to(device).double().requires_grad_(), as_batch(device, BAGS)


@pytest.mark.parametrize(
    ("step", "of", "destination"),
    [
        *[(penalised, "weights", own) for own in ("step", "hook", "sparse")],
        *[(penalised, "output", own) for own in ("step", "in_backward")],
        *[(through_func, "weights", own) for own in ("step", "sparse")],
    ],
)
def test_a_penalty_trains_the_tables(device, step, of, destination):
    (tables, exact, batch), weights = setting(device), torch.randn(4, device=device)
    if destination == "sparse":
        optimizer = torch.optim.SGD(tables.parameters(), lr=0.5)
    else:
        optimizer = pullback.optim.SGD(tables, lr=0.5, in_backward=destination == "in_backward")
    if destination == "hook":
        tables["t"].weight.register_hook(lambda gradient: None)
    found = step(lambda own: tables(*batch, own), weights, of)
    optimizer.step()
    expected = step(lambda own: plain(exact, *batch, own), weights.double(), of)
    torch.testing.assert_close((found, tables["t"].weight), (expected.float(), (exact - 0.5 * exact.grad).float()))


def test_a_penalty_moves_only_the_rows_that_were_read(device):
    tables, exact, batch = setting(device)
    optimizer = pullback.optim.AdamW(tables, lr=0.1, weight_decay=0.5)
    penalised(lambda own: tables(*batch, own), torch.randn(4, device=device), "weights")
    optimizer.step()
    assert (tables["t"].weight != exact).any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("step", [penalised, through_func])
def test_an_update_in_the_backward_refuses_a_penalty(step):
    tables, exact, batch = setting("cpu")
    pullback.optim.SGD(tables, in_backward=True)
    with pytest.raises(NotImplementedError, match="in_backward=True"):
        step(lambda own: tables(*batch, own), torch.randn(4), "weights")
    assert torch.equal(tables["t"].weight, exact.float())


def test_an_update_in_the_backward_refuses_its_own_parameters_as_inputs():
    tables, _, batch = setting("cpu")
    pullback.optim.SGD(tables, in_backward=True)
    with pytest.raises(NotImplementedError, match="detached"):
        grad(lambda own: functional_call(tables, own, batch).sum())(dict(tables.named_parameters()))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_fused_gradient_refuses_to_be_differentiated():
    tables, _, batch = setting("cpu")
    pullback.optim.SGD(tables)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        tables(*batch).square().sum().backward(create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(tables(*batch).square().sum(), tables["t"].weight, create_graph=True, allow_unused=True)


@pytest.mark.parametrize("in_backward", [False, True])
def test_per_example_gradients_leave_the_optimizer_alone(device, in_backward):
    tables, exact, (_, offsets) = setting(device)
    optimizer, ids = pullback.optim.SGD(tables, in_backward=in_backward), torch.randint(4, (3, 4), device=device)

    def ours(table, ids):
        return functional_call(tables, {"t.weight": table}, (ids,), {"lengths": offsets.diff()}).sin().sum()

    def theirs(table, ids):
        return plain(table, ids, offsets, table.new_ones(4)).sin().sum()

    found = vmap(grad(ours), (None, 0))(tables["t"].weight.detach(), ids)
    torch.testing.assert_close(found, vmap(grad(theirs), (None, 0))(exact, ids).float())
    optimizer.step()
    assert torch.equal(tables["t"].weight, exact.float())


def test_compiled_with_dense_gradients_and_weights(device, fresh_compiler):
    tables, exact, batch = setting(device)
    pullback.optim.SGD(tables)
    tables["t"].weight.register_hook(lambda gradient: None)
    weights, compiled = (
        torch.randn(4, device=device, requires_grad=True),
        torch.compile(tables, fullgraph=True, backend="aot_eager"),
    )
    outs = compiled(*batch, weights), plain(exact, *batch, weights)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), weights) for out in outs))


def test_frozen_tables_and_batch_sizes(device):
    tables, exact, batch = setting(device)
    pullback.optim.SGD(tables.requires_grad_(False), in_backward=True)
    weights = torch.randn(4, device=device)
    found = penalised(lambda own: tables(*batch, own, batch_sizes=[2]), weights, "weights")
    expected = penalised(lambda own: plain(exact, *batch, own), weights.double(), "weights")
    torch.testing.assert_close(found, expected.float())
