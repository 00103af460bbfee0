"""`pullback.compat.causal_conv1d`, against a loop over tokens in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import check_function, laid_out
from tiers import sweep

import pullback
from pullback.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

assert_close = torch.testing.assert_close


def by_token(x, weight, bias=None, documents=None, history=None, activation=None):
    (samples, channels, length), reach = x.shape, weight.shape[1] - 1
    whole = torch.cat([x.new_zeros(samples, channels, reach) if history is None else history, x], 2)
    documents = torch.zeros(samples, length) if documents is None else documents.cpu()
    of_whole, columns = torch.cat([documents[:, :1].expand(-1, reach), documents], 1), []
    for token in range(length):
        is_read = of_whole[:, token : token + reach + 1] == documents[:, token, None]
        total = (whole[..., token : token + reach + 1] * weight * is_read[:, None]).sum(2) + (
            0 if bias is None else bias
        )
        columns.append((F.silu(total) if activation else total) * (documents[:, token, None] >= 0))
    return torch.stack(columns, 2)


def check(
    device, shape, width, last=False, dtype=torch.float32, packed=False, resumes=False, activation="silu", **rest
):
    sizes = shape, (shape[1], width), shape[1:2], *[(*shape[:2], width - 1)] * resumes
    x, *others = (torch.randn(size, device=device, dtype=dtype) for size in sizes)
    documents = None
    if packed:  # with padding, and numbers that come back
        documents = (torch.rand(shape[0], shape[2], device=device) < 0.3).cumsum(1).int() % 4 - 1

    def ours(x, weight, bias, history=None):
        return causal_conv1d_fn(x, weight, bias, documents, history, activation=activation)

    def exact(x, weight, bias, history=None):
        return by_token(x, weight, bias, documents, history, activation)

    x = rest.get("view", lambda own: own)(laid_out(x, last))
    return check_function(ours, exact, [x, *others], rest.get("gradient_is_last", last))


def test_small_cases_by_hand(device):
    x, weight = torch.tensor([[[1.0, 10, 100]]], device=device), torch.tensor([[1.0, 2]], device=device)
    assert causal_conv1d_fn(x, weight).tolist() == [[[2, 21, 210]]]
    assert causal_conv1d_fn(x, weight, seq_idx=torch.tensor([[0, 0, 1]], device=device)).tolist() == [[[2, 21, 200]]]
    out, final = causal_conv1d_fn(x, weight, initial_states=x.new_full((1, 1, 1), 5), return_final_states=True)
    assert (out.tolist(), final.tolist()) == ([[[7, 21, 210]]], [[[100]]])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "width", "options"),
    [
        ((2, 6, 24), 4, {"dtype": torch.float16}),
        ((1, 5, 19), 3, {"packed": True, "resumes": True}),
        ((3, 2, 2), 4, {"resumes": True, "activation": None}),
        ((1, 3, 20), 12, {"resumes": True}),
        *sweep(
            [(2, 5, 18), 1, {"packed": True}],
            [(1, 4, 36), 8, {"packed": True, "resumes": True}],
            [(2, 3, 1), 2, {}],
            [(1, 3, 20), 12, {"packed": True}],
            [(2, 6, 16), 4, {"dtype": torch.bfloat16}],
        ),
    ],
    ids=str,
)
def test_the_result_and_every_gradient(device, shape, width, options, last):
    out = check(device, shape, width, last, **options)
    assert width > 8 or out.stride() == laid_out(out, last).stride() or shape[2] == 1


@pytest.mark.parametrize("last", [False, True])
def test_a_slice_of_a_wider_tensor_and_a_gradient_in_the_other_format(device, last):
    def sliced(x):
        return laid_out(F.pad(x, (1, 2, 3, 1)), last)[:, 3:-1, 1:-2]

    check(device, (2, 4, 16), 4, last, view=sliced, gradient_is_last=not last)


def test_16_bit_activations_with_float32_weights_and_no_bias(device):
    x, weight = (
        torch.randn(1, 4, 8, device=device).half().requires_grad_(),
        torch.randn(4, 4, device=device, requires_grad=True),
    )
    with torch.autocast(device.type, torch.bfloat16):
        out = causal_conv1d_fn(x, weight, activation="swish")
    exact = by_token(x.cpu().float(), weight.cpu(), activation="silu").half().to(device)
    assert_close(*((own, *torch.autograd.grad(own.sum(), (x, weight))) for own in (out, exact)))


@pytest.mark.real_plans
@pytest.mark.parametrize("packed", [False, True])
def test_chunks_shorter_than_the_filter_equal_one_long_call(device, packed):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 9), (3, 4)))
    # A chunk's first token goes on with the last one's document.
    documents = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1, 2], [0, 0, 1, 1, 1, 1, 2, 2, 2]], device=device)
    states, outs, sizes = x.new_zeros(2, 3, 3), [], [1, 2, 0, 4, 2]
    for chunk, own in zip(x.split(sizes, 2), documents.split(sizes, 1), strict=True):
        out, final = causal_conv1d_fn(chunk, weight, None, own if packed else None, states, True, states, "silu")
        outs.append(out)
        assert final is states
    whole = causal_conv1d_fn(x, weight, seq_idx=documents if packed else None, activation="silu")
    assert_close(*((own, *torch.autograd.grad(own.square().sum(), (x, weight))) for own in (torch.cat(outs, 2), whole)))


@pytest.mark.parametrize("last", [False, True])
def test_an_infinity_stays_in_its_document_and_does_not_vanish(device, last):
    x, weight = laid_out(torch.ones(2, 2, 8, device=device), last), torch.ones(2, 4, device=device)
    x[0, 0, 3], documents = math.inf, torch.tensor([[0] * 5 + [1] * 3] * 2, device=device)
    out = causal_conv1d_fn(x.requires_grad_(), weight, seq_idx=documents)
    (dx,) = torch.autograd.grad(
        out, x, torch.ones_like(x).index_put(tuple(torch.tensor([[1], [1], [6]], device=device)), x[0, 0, 3].detach())
    )
    assert (~out.isfinite()).nonzero().tolist() == [[0, 0, 3], [0, 0, 4]]
    assert (~dx.isfinite()).nonzero().tolist() == [[1, 1, 5], [1, 1, 6]]


@pytest.mark.parametrize("activation", [None, "silu"])
def test_what_padding_holds_reaches_no_gradient(device, activation):
    def results(filling):
        x = torch.tensor([[[1.0, 2, 3, filling, filling]]], device=device, requires_grad=True)
        weight, bias = (torch.ones(shape, device=device, requires_grad=True) for shape in ((1, 3), (1,)))
        out = causal_conv1d_fn(x, weight, bias, torch.tensor([[0, 0, 0, -1, -1]], device=device), activation=activation)
        return out, *torch.autograd.grad(out, (x, weight, bias), x.detach())

    assert_close(results(math.nan), results(0.0))


@pytest.mark.sweep
def test_states_and_taps_that_lie_over_2_to_the_31_elements_apart(kernel_device):
    memory = torch.empty(3 * 2**30 + 2, dtype=torch.float16, device=kernel_device)  # its pages stay untouched
    states, weight = memory.as_strided((1, 1, 3), (0, 0, 2**30)), memory.as_strided((1, 4), (0, 2**30), 1)
    states.copy_(torch.tensor([1.0, 10, 100]))
    weight.copy_(torch.tensor([1.0, 2, 3, 4]))
    assert causal_conv1d_fn(memory.new_full((1, 1, 1), 250), weight, initial_states=states).item() == 1321


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_nothing_to_filter(device, shape):
    x, weight = (torch.ones(own, device=device, requires_grad=True) for own in (shape, (shape[1], 4)))
    out, final = causal_conv1d_fn(x, weight, return_final_states=True)
    out.sum().backward()
    assert out.shape == shape and final.shape == (*shape[:2], 3) and not weight.grad.any()


@pytest.mark.parametrize(("width", "size"), [(4, 3), (3, 5), (1, 0), *sweep([2, 1], [12, 11])])
@pytest.mark.parametrize("is_ring", [False, True])
def test_decoding_equals_one_long_call(device, width, size, is_ring):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 5, 10), (5, width), (5,)))
    state, outs, lengths = x.new_zeros(2, size, 5).mT, [], torch.tensor([7, -3], dtype=torch.int32, device=device)
    for chunk in x.split([1, 2, 6, 1], 2):
        out = causal_conv1d_update(chunk.squeeze(2), state, weight, bias, "silu", lengths if is_ring else None)
        outs.append(out if out.ndim == 3 else out[..., None])
        lengths = lengths + chunk.shape[2]
    assert_close(torch.cat(outs, 2).cpu(), by_token(x.cpu(), weight.cpu(), bias.cpu(), activation="silu"))
    for sample in range(2):
        latest = F.pad(x[sample], (size, 0))[:, 10:]
        assert torch.equal(state[sample], latest.roll(int(lengths[sample]) * is_ring, 1))


def test_decoding_picks_entries_skips_negative_ones_and_writes_nothing_past_the_end(device):
    state, weight = torch.arange(3.0, device=device).view(3, 1, 1), torch.tensor([[10.0, 1]], device=device)
    x, entries = torch.tensor([[5.0], [6], [7], [8]], device=device), torch.tensor([2, -1, 0, 3], device=device)
    out = causal_conv1d_update(x, state, weight, conv_state_indices=entries)
    assert_close(out.flatten().cpu(), torch.tensor([25, 0, 7, math.nan]), equal_nan=True)
    assert state.flatten().tolist() == [7, 1, 5]


def test_decoding_has_gradients(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3), (3, 2)))
    before = (state := torch.randn(2, 3, 1, device=device)).clone()
    causal_conv1d_update(x, state, weight).sum().backward()
    assert_close((x.grad, weight.grad), (weight[:, 1].expand(2, 3), torch.stack([before[..., 0], x], 2).sum(0)))
    assert torch.equal(state[..., 0], x) and not state.requires_grad


def small(device, dtype=torch.float32):
    return tuple(
        torch.randn(own, device=device, dtype=dtype, requires_grad=True) for own in ((2, 3, 5), (3, 3), (3,), (2, 3, 2))
    )


def layer(x, weight, bias, history):
    documents = (torch.arange(x.shape[2], device=x.device) // 3).expand(x.shape[0], -1)
    out, final = causal_conv1d_fn(x, weight, bias, documents, history, True, activation="silu")
    return out + final.sum(2, keepdim=True)


def test_derivatives_of_every_order_and_forward_mode():
    given = small("cpu", torch.float64)
    assert torch.autograd.gradcheck(layer, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, given)


def test_per_sample_gradients(device):
    x, weight, *_ = small(device)

    def loss(weight, x):
        return causal_conv1d_fn(x[None], weight, activation="silu").square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, x)
    assert_close(found, torch.stack([torch.autograd.grad(loss(weight, own), weight)[0] for own in x]))


class Layer(torch.nn.Module):
    def forward(self, *given):
        return layer(*given)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compiled", "exported", "checkpointed"])
def test_it_trains_when(device, way, fresh_compiler):
    given, length = small(device), {2: torch.export.Dim("length", min=3, max=1000)}
    program = {
        "compiled": lambda: torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True),
        "exported": lambda: torch.export.export(
            Layer(), given, dynamic_shapes={"given": (length, None, None, None)}
        ).module(),
        "checkpointed": lambda: lambda *own: torch.utils.checkpoint.checkpoint(layer, *own, use_reentrant=False),
    }[way]()
    for own in (given, (torch.randn(2, 3, 11, device=device, requires_grad=True), *given[1:])):
        assert_close(*((out, *torch.autograd.grad(out.sin().sum(), own)) for out in (program(*own), layer(*own))))


@pytest.mark.real_plans
def test_compiled_decoding_updates_the_state(device, fresh_compiler):
    x, weight, bias, state = (own.detach() for own in small(device))
    states, compiled = (state, state.clone()), torch.compile(causal_conv1d_update, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, states[0], weight, bias), causal_conv1d_update(x, states[1], weight, bias))
    assert torch.equal(*states) and torch.equal(state, x[..., -2:])


def test_explain_names_the_kernels(kernel_device):
    x, weight, _, state = small(kernel_device)
    routes = pullback.explain(causal_conv1d_fn, x, weight)
    assert [name.removeprefix("pullback_causal_conv_") for own in routes for name in own.kernels] == [
        "fwd",
        "bwd",
        "bwd_reduce",
    ]
    before = (state := state.detach()).clone()
    (route,) = pullback.explain(causal_conv1d_update, x.detach(), state, weight.detach())
    assert route.kernels == ("pullback_causal_conv_decode",)
    pullback.explain(causal_conv1d_update, x, state, weight)
    pullback.explain(causal_conv1d_fn, x, weight, return_final_states=True, final_states_out=state)
    assert torch.equal(state, before)


X, WEIGHT, STATE = torch.ones(2, 3, 5), torch.ones(3, 4), torch.ones(2, 3, 3)
ERRORS = {
    r"x must be \[batch, dim, seqlen\], but": lambda: causal_conv1d_fn(X[0], WEIGHT),
    "x must be float16": lambda: causal_conv1d_fn(X.long(), WEIGHT),
    r"weight must be \[dim, width\]": lambda: causal_conv1d_fn(X, WEIGHT[:, None]),
    r"weight must have shape \[3, 3\]": lambda: causal_conv1d_fn(X, WEIGHT.T),
    "weight must be on x's device": lambda: causal_conv1d_fn(X, WEIGHT.to("meta")),
    r"bias must have shape \[3\]": lambda: causal_conv1d_fn(X, WEIGHT, WEIGHT[0]),
    "seq_idx must be int32 or int64": lambda: causal_conv1d_fn(X, WEIGHT, seq_idx=X[:, 0]),
    r"seq_idx must have shape \[2, 5\]": lambda: causal_conv1d_fn(X, WEIGHT, seq_idx=X[0].int()),
    r"initial_states must have shape \[2, 3, 3\]": lambda: causal_conv1d_fn(X, WEIGHT, initial_states=X),
    "final_states_out must have shape": lambda: causal_conv1d_fn(X, WEIGHT, None, None, None, True, X),
    "activation must be None": lambda: causal_conv1d_fn(X, WEIGHT, activation="relu"),
    r"conv_state must be \[batch, dim, at least 3\]": lambda: causal_conv1d_update(X, STATE[..., :2], WEIGHT),
    r"conv_state must have shape \[2, 3, 3\]": lambda: causal_conv1d_update(X, STATE[:1], WEIGHT),
    "must not be expanded": lambda: causal_conv1d_update(X, STATE[:1].expand(2, 3, 3), WEIGHT),
    r"cache_seqlens must have shape \[2\]": lambda: causal_conv1d_update(X, STATE, WEIGHT, cache_seqlens=X[0, 0].int()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        ERRORS[message]()


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "packed"), [((2, 300, 1040), False), ((3, 77, 333), True), ((5, 512, 40), True)], ids=str
)
def test_real_tiles_are_right_and_repeatable(shape, packed, last):
    check(torch.device("cuda"), shape, 4, last, torch.bfloat16, packed, resumes=packed)
    x, weight = (
        laid_out(torch.randn(shape, device="cuda"), last),
        torch.randn(shape[1], 4, device="cuda", requires_grad=True),
    )
    assert torch.equal(*(torch.autograd.grad(causal_conv1d_fn(x, weight), weight, x)[0] for _ in range(2)))
