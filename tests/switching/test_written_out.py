"""Ways of writing attention out. Each gives torch's results, on our kernels or not."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from accelerated import assert_same, check, results, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import pullback

B, H, L, D = 2, 3, 6, 8
KEEP = torch.ones(L, L).tril().bool()
WITH_AN_EMPTY_ROW = KEEP & (torch.arange(L) > 0)


class Written(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.qkv, self.bias = nn.Parameter(torch.randn(3, B, H, L, D)), nn.Parameter(torch.randn(H, L, L))

    def forward(self):
        return self.formula(*(own.clone() for own in self.qkv), self.bias)


def in_place(q, k, v, bias):
    scores = same = q @ k.mT
    scores *= 0.3
    scores += bias
    scores.masked_fill_(~KEEP, -math.inf)
    return same.softmax(-1) @ v


def merged_heads(q, k, v, bias):
    scores = torch.baddbmm(torch.full((1,), math.nan), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.2)
    weights = (scores.view(B, H, L, L) + bias).softmax(3).view(-1, L, L)
    return torch.bmm(weights, v.flatten(0, 1)).view(-1)


def by_einsum(q, k, v, bias):
    q, k, v = (own.transpose(1, 2) for own in (q, k, v))
    return torch.einsum("bjhd,bhij->bihd", v, (torch.einsum("bjhd,bihd->bhij", k, q) - bias).softmax(dim=-1))


def many_terms(q, k, v, bias):
    scores = q @ k.mT + bias + bias[0] + bias[0, 0] + bias[:, :, :1] + bias.mT
    for shift in range(4):
        scores = scores.masked_fill(torch.eye(L).bool().roll(shift, 0), -1e9)
    return F.softmax(scores, -1) @ v


def mask_like_the_scores(q, k, v, bias):
    scores = q @ k.mT
    return (scores + scores.new_zeros(L)).masked_fill(torch.ones_like(scores).triu(1).bool(), -1e9).softmax(-1) @ v


MOVE = {
    "in place": in_place,
    "merged heads": merged_heads,
    "einsum": by_einsum,
    "many terms": many_terms,
    "scaled last": lambda q, k, v, bias: torch.softmax((bias + q @ k.mT) / torch.tensor(3.0), -1) @ v,
    "a scale for each head": lambda q, k, v, bias: (bias[:, :1, :1] * (q @ k.mT)).softmax(-1) @ v,
    "one key head": lambda q, k, v, bias: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "where": lambda q, k, v, bias: torch.where(KEEP, q @ k.mT, -1e30).softmax(-1) @ v,
    "an empty row": lambda q, k, v, bias: (q @ k.mT).masked_fill(~WITH_AN_EMPTY_ROW, -1e9).softmax(-1) @ v,
    "scaled after its mask": lambda q, k, v, bias: ((q @ k.mT).masked_fill(~KEEP, -1e20) / 3).softmax(-1) @ v,
    "a mask like the scores": mask_like_the_scores,
    "a bias from q": lambda q, k, v, bias: (q @ k.mT + q[..., :L]).softmax(-1) @ v,
    "no dropout": lambda q, k, v, bias: F.dropout((q @ k.mT).softmax(-1), 0.5, False, True) @ v,
}


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx, gradient):
        (weights,) = ctx.saved_tensors
        return weights * (gradient - (gradient * weights).sum(-1, keepdim=True))


opaque_softmax = Softmax.apply


def through_a_function(q, k, v, bias):
    scores = q @ q.mT
    scores += bias + q[..., :L]
    return opaque_softmax(scores / 2) @ v


def through_torchscript(q, k, v, bias):
    return torch.jit.CompilationUnit("def softmax(x):\n  return x.softmax(-1)\n").softmax(q @ k.mT + bias) @ v


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.mark_dirty(scores.mul_(2))
        return scores

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


doubled = Doubling.apply


def changed_by_a_function(q, k, v, bias):
    return doubled(q @ k.mT + bias).softmax(-1) @ v


def without_gradients(q, k, v, bias):
    with torch.no_grad():
        scores = q @ k.mT
    return (scores + bias).softmax(-1) @ v


def queries_changed_later(q, k, v, bias):
    scores = q @ k.detach().mT
    q.detach()[0].zero_()
    return scores.detach().softmax(-1) @ v


def bias_changed_later(q, k, v, bias):
    scores = q @ k.mT + (own := bias.clone())
    own *= 2
    return scores.softmax(-1) @ v


def changed_through_a_view(q, k, v, bias):
    scores = q @ k.mT
    scores.view(-1, L, L).add_(bias[0])
    return scores.softmax(-1) @ v


def changed_after_its_use(q, k, v, bias):
    scores = q @ k.mT
    shifted = scores + bias
    scores[0] = 0
    return (shifted.softmax(-1) + scores.softmax(-1)) @ v


STAY = {
    **{own.__name__: own for own in (through_a_function, through_torchscript, queries_changed_later)},
    **{own.__name__: own for own in (bias_changed_later, changed_through_a_view, changed_after_its_use)},
    **{own.__name__: own for own in (changed_by_a_function, without_gradients)},
    "over the queries": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "a fill scaled away": lambda q, k, v, bias: ((q @ k.mT).masked_fill(~KEEP, -1e4) / 1e4).softmax(-1) @ v,
    "a mild fill": lambda q, k, v, bias: (q @ k.mT).masked_fill(~KEEP, -1.0).softmax(-1) @ v,
    "a scale for each key": lambda q, k, v, bias: (q @ k.mT * bias[0, 0]).softmax(-1) @ v,
    "a negated mask": lambda q, k, v, bias: ((q @ k.mT).masked_fill(~KEEP, -1e9) * -1).softmax(-1) @ v,
    "a weighted add": lambda q, k, v, bias: (q @ k.mT).add(bias, alpha=2).softmax(-1) @ v,
    "scaled weights": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * 2) @ v,
    "transposed weights": lambda q, k, v, bias: (q @ k.mT).softmax(-1).mT @ v,
    "weights on the right": lambda q, k, v, bias: v.mT @ (q @ k.mT).softmax(-1),
    "axes that do not nest": lambda q, k, v, bias: (q @ k.mT).view(H, B, L, L).softmax(-1) @ v.view(H, B, L, D),
    "dropout first": lambda q, k, v, bias: F.dropout(q @ k.mT, 0.5).softmax(-1) @ v,
    "more values than weights": lambda q, k, v, bias: (q[:1] @ k[:1].mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", MOVE)
def test_what_moves(name):
    report, seen = check(Written(MOVE[name]), Written.__call__)
    assert report.moved == {"": "written-out attention"} and [name for name, _ in seen] == ["forward", "backward"]


@pytest.mark.parametrize("name", STAY)
def test_what_stays(name):
    report, seen = check(Written(STAY[name]), Written.__call__, share=1e-6)
    assert not seen and "that our kernels lack" in report.stayed[""]


@pytest.mark.parametrize("name", [*MOVE, "scaled weights", "through_a_function"])
def test_under_autocast(name):
    check(Written((MOVE | STAY)[name]), torch.autocast("cpu")(lambda model: model()), share=5e-2)


def test_scores_in_float32_stay_in_float32():
    def formula(q, k, v, bias):
        with torch.autocast("cpu", enabled=False):
            scores = q @ k.mT
        return scores.softmax(-1) @ v

    seen = check(Written(formula), torch.autocast("cpu")(lambda model: model()), share=2e-2)[1]
    assert {call.q.dtype for _, call in seen} == {torch.float32}


def test_dropout_is_drawn_in_the_kernel():
    model = Written(lambda q, k, v, bias: F.dropout((0 * q @ k.mT).softmax(-1), 0.25) @ torch.eye(L))
    report = pullback.accelerate(model, always=True)
    assert model().unique().tolist() == pytest.approx([0, 1 / L / 0.75]) and report.moved


def test_a_gradient_penalty():
    def penalty(model):
        return torch.autograd.grad(model().square().sum(), model.qkv, create_graph=True)[0]

    for formula in in_place, through_a_function:
        check(Written(formula), penalty)


def with_weights(q, k, v, bias):
    weights = F.dropout((q @ k.mT + bias).softmax(-1), 0.2)
    return weights @ v, weights


def hooked_later(q, k, v, bias):
    out = (weights := (q @ k.mT).softmax(-1)) @ v
    if weights.requires_grad:
        weights.register_hook(lambda gradient: 2 * gradient)
    return out


def used_twice(q, k, v, bias):
    weights = F.dropout((q @ k.mT).softmax(-1), 0.5)
    return sum([weights @ v, weights @ q])


def scores_used_in_a_loop(q, k, v, bias):
    scores, out = q @ k.mT, 0
    for _ in range(2):
        out = out + scores.softmax(-1) @ v
    return out


def from_a_helper(q, k, v, bias):
    return torch.cat(with_weights(q, k, v, bias), -1)


@pytest.mark.parametrize("formula", [hooked_later, used_twice, scores_used_in_a_loop, from_a_helper])
def test_weights_that_are_needed_later_stay(formula):
    report, seen = check(Written(formula), Written.__call__, share=1e-6)
    assert not seen and "keeps, returns or reuses" in report.stayed[""]


def test_a_name_that_is_assigned_again_is_no_later_use():
    def formula(q, k, v, bias):
        for _ in range(2):
            x = (q @ k.mT).softmax(-1)
            x = x @ v
            q = x + 1
        return x

    assert check(Written(formula), Written.__call__)[0].moved


class Flagged(Written):
    def forward(self, need_weights):
        q, k, v = self.qkv
        out = (weights := (q @ k.mT + self.bias).softmax(-1)) @ v
        return out + (weights[..., :1] if need_weights else 0)


class FlaggedLater(Written):
    def forward(self, need_weights):
        q, k, v = self.qkv
        out = (weights := (q @ k.mT + self.bias).softmax(-1)) @ v
        need_weights = self.training
        return out + (weights[..., :1] if need_weights else 0)


@pytest.mark.parametrize(
    ("kind", "flag", "moves"), [(Flagged, False, True), (Flagged, True, False), (FlaggedLater, False, False)]
)
def test_a_use_behind_an_argument_that_is_off_is_no_use(kind, flag, moves):
    assert bool(check(kind(None), lambda own: own(flag))[0].moved) == moves


def hooked_before_its_dropout(q, k, v, bias):
    if (weights := (q @ k.mT + bias).softmax(-1)).requires_grad:
        weights.retain_grad()
    return F.dropout(weights) @ v


def partly_without_gradients(q, k, v, bias):
    with torch.no_grad():
        scores = q @ k.mT
    return F.dropout((scores + bias).softmax(-1)) @ v


class Probe(nn.Module):
    def forward(self, weights):
        if weights.requires_grad:
            weights.retain_grad()
        return weights


class Probed(Written):
    def __init__(self):
        super().__init__(None)
        self.probe = Probe()

    def forward(self):
        q, k, v = self.qkv
        return F.dropout(self.probe((q @ k.mT + self.bias).softmax(-1))) @ v


@pytest.mark.parametrize(
    "make", [lambda: Written(hooked_before_its_dropout), lambda: Written(partly_without_gradients), Probed]
)
def test_a_layer_that_heeds_grad_mode_keeps_torchs_dropout(make):
    report, seen = check(make(), lambda own: checkpoint(lambda x: x * own(), own.bias.sum(), use_reentrant=True))
    assert not seen and "" in report.stayed


OFFSET = {
    "written out": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1)) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", F.dropout(torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)), v
    ),
    "fused": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.5),
}


class Offset(Written):
    def forward(self):
        return self.formula(*(own.clone() + self.bias[None, :, :1, :1].expand(1, H, 1, D) for own in self.qkv))


def reentrantly(model):
    return checkpoint(lambda x: x * model(), torch.ones((), requires_grad=True), use_reentrant=True)


@pytest.mark.parametrize("form", OFFSET)
def test_operands_that_look_like_sums_of_biases_move_in_either_grad_mode(form):
    """Without grad mode a view of a parameter still has `requires_grad`, as in the first DeBERTa."""
    ours, _, report = twins(Offset(OFFSET[form]))
    checkpointed = results(ours, reentrantly)
    assert_same(checkpointed, results(ours, Offset.__call__))
    assert report.moved


def test_a_repeat_that_would_draw_other_dropout_raises():
    def formula(q, k, v, bias):
        return F.dropout(((q @ k.mT + bias) * bias.mean().exp()).softmax(-1)) @ v  # a number only without grad mode

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        results(twins(Written(formula))[0], reentrantly)


def test_the_report_names_the_first_step_that_we_lack():
    def formula(q, k, v, bias):
        scores = q @ k.mT
        return ((scores - scores.amax(-1, keepdim=True)).softmax(-1) @ v).transpose(1, 2)

    assert check(Written(formula), Written.__call__)[0].stayed[""].endswith("(amax)")


def test_an_attribute_is_not_taken_for_a_global_of_its_name():
    class Named(Written):
        def forward(self):
            q, k, v = self.qkv
            return (q @ k.mT + self.bias + self.through_a_checkpoint).softmax(-1) @ v

    (model := Named(None)).through_a_checkpoint = 0
    assert check(model, Named.__call__)[0].moved


def through_a_checkpoint(x):
    return checkpoint(torch.sin, x)


class Keeping(Written):
    def forward(self):
        q, k, v = self.qkv
        self.weights = (q @ k.mT + self.bias).softmax(-1)
        return self.weights @ v


def test_weights_in_an_attribute_are_torchs():
    ours, model, report = twins(Keeping(None))
    torch.testing.assert_close(*(torch.autograd.grad(own().square().sum(), own.weights) for own in (ours, model)))
    assert type(ours.weights) is torch.Tensor and not report.moved


def test_weights_that_slip_out_are_computed_before_their_sources_change():
    kept = []

    def formula(q, k, v, bias):
        kept.append((q @ k.mT + bias).softmax(-1))
        return kept[-1] @ v

    for own in twins(Written(formula))[:2]:
        own()
        own.bias.data.neg_()
    torch.testing.assert_close(*(own + 0 for own in kept))


class Unasked(Written):
    """As transformers' layers are written."""

    def forward(self, output_attentions=False):
        q, k, v = self.qkv
        weights = (q @ k.mT + self.bias).softmax(-1)
        return weights @ v, weights


def test_unasked_weights_are_computed_when_read_and_the_layer_then_stays():
    ours, model, report = twins(Unasked(None))
    assert type(ours(True)[1]) is torch.Tensor and not report.moved
    ours()
    assert report.moved
    for _ in range(2):
        assert_same(*(results(own, lambda own: own()[0].sum() + own()[1].square()) for own in (ours, model)))
    assert not report.moved and type(ours()[1]) is torch.Tensor


@pytest.mark.parametrize("reentrant", [False, True])
def test_reading_weights_does_not_change_a_checkpointed_call(reentrant):
    def forward(model):
        def run(x):
            return tuple(x * own for own in model())

        both = [checkpoint(run, model.bias.sum(), use_reentrant=reentrant) for _ in range(2)]
        return both[0][0] * both[1][1].sum()

    check(Unasked(None), forward)


def test_a_reentrant_checkpoint_does_not_count_as_reading_weights():
    ours, _, report = twins(Unasked(None))
    checkpoint(lambda x: (x * (both := ours())[0], both[1]), ours.bias.sum(), use_reentrant=True)[0].sum().backward()
    ours()
    assert report.moved


def with_a_dead_end(q, k, v, bias):
    """Deferring its first product would change the order of the saved tensors, and of the dropouts."""
    weights, other = F.dropout((q @ k.mT).softmax(-1)), F.dropout(bias.sin() * v[..., :L].cos())
    return weights.tanh() * other


def with_a_dead_end_and_attention(q, k, v, bias):
    return (q @ k.mT + with_a_dead_end(q, k, v, bias)).softmax(-1) @ v


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("formula", [with_a_dead_end, with_a_dead_end_and_attention])
def test_a_dead_end_does_not_change_a_checkpointed_call(formula, reentrant):
    def forward(model, run=lambda function, x: checkpoint(function, x, use_reentrant=reentrant)):
        return run(lambda x: x * model(), model.bias.sum())

    ours, first_call = (twins(model)[0] for model in [Written(formula)] * 2)
    expected = results(first_call, lambda model: forward(model, lambda function, x: function(x)))
    for _ in range(2):
        assert_same(results(ours, forward), expected)


def test_a_dead_end_is_deferred_only_once():
    def formula(q, k, v, bias):
        kinds.append((type(scores := q @ k.mT) is torch.Tensor, type(other := k @ v.mT) is torch.Tensor))
        return (scores + other.tanh()).softmax(-1) @ v

    kinds, (ours, model, report) = [], twins(Written(formula))
    found = [results(ours, lambda own: own()) for _ in range(2)]
    assert kinds == [(False, False), (False, True)] and report.moved
    assert_same(found[1], results(model, lambda own: own()))


@pytest.mark.parametrize("change", [torch.Tensor.neg_, lambda bias: bias.untyped_storage().resize_(0)])
def test_weights_that_can_no_longer_be_computed_raise(change):
    model = Unasked(None)
    pullback.accelerate(model, always=True)
    weights = model()[1]
    change(model.bias.detach())
    weights.register_hook(print)  # as FSDP does, after it has freed the parameters
    with pytest.raises(RuntimeError, match="Pass output_attentions=True"):
        weights.sum()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_weights_are_an_ordinary_tensor_to_their_reader(context):
    ours, model, _ = twins(Unasked(None))
    with context():
        weights, expected = ours()[1], model()[1]
    torch.testing.assert_close(torch.from_numpy(weights.numpy()), expected)
    torch.testing.assert_close(copy.deepcopy(weights), expected)
    assert repr(weights) == repr(expected)


def written(q, k, v):
    return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)


recompute = checkpoint  # a name that the code is not known by


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["written", "fused", "scores"])
def test_a_checkpoint_within_the_layer(way, reentrant):
    def of_scores(q, k, v, bias):
        return checkpoint(lambda scores: scores.softmax(-1) @ v.detach(), q @ k.mT, use_reentrant=reentrant)

    def whole(q, k, v, bias):
        return recompute(written if way == "written" else fused, q, k, v, use_reentrant=reentrant)

    report, seen = check(Written(of_scores if way == "scores" else whole), Written.__call__, share=1e-6)
    assert not seen and report.stayed == {"": "it checkpoints within its own forward"}


class WithModules(Written):
    def __init__(self):
        super().__init__(None)
        self.attend = nn.Softmax(-1)

    def forward(self):
        q, k, v = self.qkv
        return self.attend(q @ k.mT) @ v


def test_a_softmax_module_moves_unless_it_has_a_hook():
    model = WithModules()
    assert check(model, Written.__call__)[0].moved
    model.attend.register_forward_hook(lambda module, inputs, output: None)
    assert not check(model, Written.__call__)[0].moved


def test_a_hook_on_the_weights_fires():
    gradients = []

    def formula(q, k, v, bias):
        (weights := (q @ k.mT).softmax(-1)).register_hook(gradients.append)
        return weights @ v

    check(Written(formula), Written.__call__)
    assert torch.equal(*gradients)


def test_bad_input_gets_torchs_error():
    model = Written(lambda q, k, v, bias: (q @ k.mT).softmax(-1) @ v[..., 1:, :])
    pullback.accelerate(model, always=True)
    with pytest.raises(RuntimeError, match="batch2"):
        model()
