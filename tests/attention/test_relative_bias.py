"""`RelativeBias` and `ALiBi`: biases that are never stored."""

import dataclasses
import functools
import io
import math

import pytest
import torch
from oracle import check_attention, check_varlen, formula, make_qkv, padding_mask, random_layout
from tiers import sweep
from torch.func import grad, hessian, jvp, vmap

import pullback
from pullback import ALiBi, RelativeBias
from pullback.bench.workloads import ATTENTION
from pullback.ops.attention import reference
from pullback.ops.attention.common import relative_bias
from pullback.ops.attention.common.params import Setup
from pullback.ops.attention.dispatch import DISPATCHER
from pullback.ops.attention.triton.heuristics import Config, Configs
from pullback.runtime.plan import unrecorded


def relative(device, *shape, dtype=torch.float16):
    return RelativeBias(torch.randn(shape, device=device).to(dtype))


def alibi(device, *shape):
    return ALiBi(torch.rand(shape, device=device) / 4)


@pytest.fixture(params=["atomic", "ordered"])
def both_orders(request):
    """The table's gradient has a kernel of its own in deterministic mode."""
    if request.param == "ordered":
        request.getfixturevalue("deterministic")


def test_which_entry_a_score_takes(device):
    q, k = torch.zeros(1, 2, 1, device=device), torch.zeros(1, 3, 1, device=device)
    table = torch.tensor([[1.0, 2, 3, 4]], device=device).log()
    weights = pullback.attention(q, k, torch.eye(3, device=device)[None], bias=RelativeBias(table))
    assert weights.flatten().tolist() == pytest.approx([2 / 9, 3 / 9, 4 / 9, 1 / 6, 2 / 6, 3 / 6])


@pytest.fixture
def staged_bounds(monkeypatch):
    """The interpreter does not notice reads out of bounds, and those of a staged table have no mask."""
    interpreter, spans, stage = pytest.importorskip("triton.runtime.interpreter"), [], relative_bias.launch
    load = interpreter.InterpreterBuilder.create_masked_load

    def stage_and_note(kernel, programs, table, copies, *rest):
        with unrecorded():
            spans[:] = [(own.pointer.data_ptr(), own.pointer.data_ptr() + own.pointer.nbytes) for own in copies]
        stage(kernel, programs, table, copies, *rest)

    def checked_load(builder, pointers, mask, *rest):
        for start, end in spans:
            inside = (start <= pointers.data) & (pointers.data < end)
            assert inside[mask.data].all() or not inside[mask.data].any()
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(relative_bias, "launch", stage_and_note)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", checked_load)


@pytest.mark.real_plans
@pytest.mark.parametrize("kind", ["plain", *sweep("varlen", "layout")])
@pytest.mark.parametrize("keys", [129, *sweep(128)])
def test_in_a_gpus_tiles(kernel_device, both_orders, staged_bounds, kind, keys):
    """They are wide enough for whole vectors, unlike the interpreter's own."""
    configs, bias = Configs(Config(128, 64), Config(64, 32), Config(32, 64)), relative(kernel_device, 1, 1, keys + 128)
    if kind == "layout":
        configs = configs._replace(fwd=Config(64, 64))
    with DISPATCHER.override("triton", config=lambda *_: configs):
        if kind == "varlen":
            q, k, v = (torch.randn(total, 1, 16, device=kernel_device).half() for total in (132, keys + 5, keys + 5))
            check_varlen(q, k, v, [129, 3], [5, keys], bias=bias)
        else:
            layout = random_layout(1, 9, math.ceil(keys / 16), 16) if kind == "layout" else None
            check_attention(*make_qkv(kernel_device, (1, 1), 129, keys), bias=bias, layout=layout)


def test_a_table_that_an_odd_batch_shares(device, both_orders):
    check_attention(*make_qkv(device, (3, 1), 35, 20), bias=relative(device, 1, 54), with_lse=True)


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [(), (2,), (4,), (3, 1), (3, 2), (3, 4)], ids=str)
def test_table_shapes(device, both_orders, batch):
    check_attention(*make_qkv(device, (3, 4), 35, 41, kv_heads=2), bias=relative(device, *batch, 75), with_lse=True)


@pytest.mark.parametrize("dtype", [torch.float64, *sweep(torch.bfloat16, torch.float32)], ids=str)
def test_dtypes_and_strides(device, dtype):
    table = torch.randn(2 * 79 + 1, 2, device=device).to(dtype)[1::2].T
    check_attention(*make_qkv(device, (1, 2), 40, dtype=torch.float32), bias=RelativeBias(table))


@pytest.mark.sweep
def test_an_expanded_table(device):
    for shape in ((79,), (2, 1)):
        bias = RelativeBias(torch.randn(shape, device=device).expand(2, 2, 79)), relative(device, 79)
        check_attention(*make_qkv(device, (2, 2), 40), bias=bias[0], allow_rounded_out=True)
        check_attention(*make_qkv(device, (2, 2), 40), bias=bias, allow_rounded_out=True)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "window"),
    [
        (70, 45, "top-left", (20, None)),
        *sweep([20, 150, True, None], [150, 20, True, None], [70, 70, False, (3, 21)], [33, 2, False, None]),
    ],
)
def test_causal_and_window(device, both_orders, queries, keys, causal, window):
    bias = relative(device, queries + keys - 1)
    check_attention(*make_qkv(device, (1, 1), queries, keys), bias=bias, causal=causal, window=window)


@pytest.mark.parametrize("both_orders", ["atomic", *sweep("ordered")], indirect=True)
def test_with_everything(device, both_orders):
    bias = relative(device, 2, 75), torch.randn(35, 41, device=device), alibi(device, 1, 4)
    mask = padding_mask(device, [30], 41), torch.rand(35, 41, device=device) < 0.8
    options = {"causal": True, "softcap": 3.0, "dropout": 0.2, "sinks": torch.randn(4, device=device)}
    check_attention(*make_qkv(device, (1, 4), 35, 41, kv_heads=2), bias=bias, mask=mask, with_lse=True, **options)


@pytest.mark.parametrize("block", [16, *sweep(32, 64)])
def test_layout(device, both_orders, block):
    length = 5 * block - 3
    bias, layout = relative(device, 2 * length - 1), random_layout(1, 5, 5, block)
    check_attention(*make_qkv(device, (1, 1), length), bias=bias, layout=layout)


@pytest.mark.parametrize("queries", [3, *sweep(1)])
def test_decoding(device, queries):
    qkv, mask = make_qkv(device, (1, 2), queries, 150, kv_heads=1), padding_mask(device, [139], 150)
    check_attention(*qkv, bias=relative(device, 2, queries + 149), mask=mask, causal=True)


def test_scattered_keys_in_a_long_call(kernel_device):
    length = 2100 if kernel_device.type == "cuda" else 75
    bias = relative(kernel_device, 2 * length - 1), torch.randn(length, device=kernel_device)
    mask = torch.rand(length, device=kernel_device) < 0.3
    check_attention(*make_qkv(kernel_device, (1, 1), length), bias=bias, mask=mask)


def test_table_holds_minus_infinity_and_hidden_nans(device):
    table = torch.randn(79, device=device)
    table[:30] = table[38:40] = -math.inf
    qkv = make_qkv(device, (1, 1), 40)
    results = check_attention(*qkv, bias=RelativeBias(table), causal=True, with_lse=True, allow_rounded_out=True)
    assert (results["lse"][..., :2] == -math.inf).all() and not results["dbias0"][38:].any()
    table[40:] = math.nan
    assert torch.equal(pullback.attention(*qkv, bias=RelativeBias(table), causal=True), results["out"])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_empty(device, queries, keys):
    table = torch.randn(2, max(queries + keys - 1, 0), device=device, requires_grad=True)
    slopes = torch.rand(2, device=device, requires_grad=True)
    out = pullback.attention(*make_qkv(device, (1, 2), queries, keys), bias=(RelativeBias(table), ALiBi(slopes)))
    assert not any(own.any() for own in (out, *torch.autograd.grad(out.sum(), (table, slopes))))


@pytest.mark.parametrize("causal", [True, *sweep(False, "top-left")])
def test_varlen(device, both_orders, causal):
    q, k, v = (torch.randn(total, 1, 16, device=device).half() for total in (61, 78, 78))
    check_varlen(q, k, v, [35, 0, 7, 19], [21, 3, 54, 0], bias=relative(device, 1, 1, 88), causal=causal)


@pytest.mark.sweep
def test_varlen_with_a_layout_and_a_term_for_each_sequence(device, both_orders):
    bias, layout = (relative(device, 2, 1, 139), alibi(device, 2, 2)), random_layout(2, 5, 5, 16)
    check_varlen(*torch.randn(3, 91, 2, 16, device=device), [21, 70], [21, 70], bias=bias, layout=layout)


def test_short_sequences_read_the_middle_of_a_table(device):
    """Whatever the maxima, and whatever lies beyond their reach."""
    x, bounds = torch.randn(12, 2, 16, device=device, requires_grad=True), torch.tensor([0, 5, 12])
    table = torch.full((2, 79), math.nan, device=device)
    table[:, 33:46] = torch.randn(2, 13, device=device)
    out = pullback.attention_varlen(x, x, x, bounds, bounds, 40, 40, bias=RelativeBias(table.requires_grad_()))[:5]
    alone = pullback.attention(*[x[:5].transpose(0, 1)] * 3, bias=RelativeBias(table[:, 35:44])).transpose(0, 1)
    torch.testing.assert_close(*((own, *torch.autograd.grad(own.square().sum(), (x, table))) for own in (out, alone)))


@pytest.mark.parametrize("causal", [False, *sweep("top-left")])
@pytest.mark.parametrize("shape", [(2,), *sweep((2, 2), (2, 1))], ids=str)
def test_alibi_learned_or_not(device, shape, causal):
    qkv, bias = make_qkv(device, (2, 2), 20, 37, dtype=torch.float32), alibi(device, *shape)
    learned = check_attention(*qkv, bias=bias, causal=causal, allow_rounded_out=True)["out"]
    torch.testing.assert_close(pullback.attention(*qkv, bias=bias, causal=causal), learned)
    halves = (ALiBi(bias.slopes / 2),) * 2
    torch.testing.assert_close(pullback.attention(*qkv, bias=halves, causal=causal), learned)


@pytest.mark.real_plans
def test_plans_take_new_tables_and_lengths(kernel_device):
    for keys in (20, 20, *range(21, 28)):
        qkv, bias = make_qkv(kernel_device, (1, 1), 3, keys), relative(kernel_device, 1, keys + 2)
        check_attention(*qkv, bias=bias)


def test_the_kernels_buffers_grow_linearly(kernel_device, both_orders, monkeypatch):
    sizes, buffer = [], Setup.buffer
    monkeypatch.setattr(Setup, "buffer", lambda *own, **flags: sizes.append(x := buffer(*own, **flags)) or x)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    q, table = (torch.zeros(shape, device=kernel_device, requires_grad=True) for shape in ((1, 8192, 16), (16383,)))
    pullback.attention(q, q, q, bias=RelativeBias(table)).sum().backward()
    assert 0 < max(own.numel() for own in sizes) <= q.numel()


def test_pytorch_path_in_many_chunks(monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 2 * 41 * 8)
    check_attention(*make_qkv("cpu", (1, 2), 35, 41), bias=(relative("cpu", 2, 75), alibi("cpu", 2)))


def attend(q, table, slopes, attention=pullback.attention):
    return attention(q, q, q, bias=(RelativeBias(table), ALiBi(slopes)), causal=True)


def plain(*inputs):
    return attend(*inputs, attention=formula)[0]


def draw(device, length=6, batch=()):
    return tuple(torch.randn(*batch, *shape, device=device) for shape in ((2, length, 4), (2, 2 * length - 1), (2,)))


def step(function, inputs, learned=3):
    leaves = [x.detach().requires_grad_() for x in inputs[:learned]]
    out = function(*leaves, *inputs[learned:])
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=2e-4, atol=2e-4)


def loss_of(function):
    return lambda *inputs: function(*inputs).square().sum()


def first(batch, mapped):
    return [x if place in mapped else x[0] for place, x in enumerate(batch)]


TRANSFORMS = {
    "per-example gradients": lambda f, x: vmap(grad(loss_of(f), (0, 1, 2)), (0, None, None))(*first(x, [0])),
    "mapped terms": lambda f, x: step(vmap(f, (None, 0, 0)), first(x, [1, 2])),
    "jvp": lambda f, x: jvp(f, tuple(first(x, [])), tuple(own[1] for own in x)),
    "hessian": lambda f, x: hessian(loss_of(f), (1, 2))(*first(x, [])),
}


@pytest.mark.real_plans
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, name):
    batch = draw(device, batch=(3,))
    assert_close(*(TRANSFORMS[name](function, batch) for function in (attend, plain)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", *sweep("inductor")])
def test_compiled_for_any_length(device, fresh_compiler, backend):
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for length, stance in ((6, "default"), (19, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, inputs := draw(device, length)), step(plain, inputs))


class Attending(torch.nn.Module):
    def forward(self, q, bias, slopes):
        return pullback.attention(q, q, q, bias=(bias, ALiBi(slopes)), causal=True)


@pytest.mark.parametrize("strict", [False, *sweep(True)])
@pytest.mark.parametrize("is_learned", [False, True])
def test_exported_for_any_length(is_learned, strict):
    (q, table, slopes), length = draw("cpu"), torch.export.Dim("length", min=2, max=1000)
    example, dynamic = (
        (q, RelativeBias(table), slopes.requires_grad_(is_learned)),
        ({1: length}, [{1: 2 * length - 1}], None),
    )
    program = torch.export.export(Attending(), example, dynamic_shapes=dynamic, strict=strict)
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    module, inputs = torch.export.load(file).module(), draw("cpu", 21)
    run = functools.partial(step, lambda q, table, slopes: module(q, RelativeBias(table), slopes), inputs)
    assert_close(run(2 + is_learned), step(plain, inputs, 2 + is_learned))
    if not is_learned:
        with pytest.raises(NotImplementedError, match="slopes get a gradient only if they required one"):
            run(3)


def test_the_operator_takes_the_arguments_of_older_programs():
    q = torch.randn(1, 5, 4, requires_grad=True)
    arguments = (q, q, q, *[None] * 6, [], [], [], [], [], False, None, None, 0.5, None, 0.0, False)
    outs = torch.ops.pullback.attention_forward(*arguments)[0], pullback.attention(q, q, q)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), q)) for out in outs))


def test_the_benchmark_compares_like_with_like():
    workload = dataclasses.replace(ATTENTION["relative"], shape=(2, 3, 12, 16), peers=())
    contenders = workload.prepare(torch.device("cpu")).contenders
    assert [own.name for own in contenders] == ["pullback", "pullback, dense bias", "SDPA"]
    for contender in contenders:
        contender.check()
