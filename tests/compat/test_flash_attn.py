import pytest
import torch
import torch.nn.functional as F
from oracle import check_attention, formula, make_qkv, packed_formula

from pullback.compat import flash_attn
from pullback.runtime import plan


def alibi(slopes, queries, keys):
    query, key = (torch.arange(size, device=slopes.device) for size in (queries, keys))
    return -slopes[..., None, None] * (query[:, None] + keys - queries - key).abs()


@pytest.mark.parametrize(("queries", "keys", "slopes"), [(20, 37, (2,)), (1, 70, (2, 2))])
def test_func(device, queries, keys, slopes):
    slopes = torch.rand(slopes, device=device) / 4

    def ours(*qkv, **_):
        arguments = 0.0, 0.3, True, (25, -1), 2.0, slopes, False, True
        out, lse, _ = flash_attn.flash_attn_func(*(x.transpose(1, 2) for x in qkv), *arguments)
        return out.transpose(1, 2), lse

    def plain(*qkv, **_):
        return formula(*qkv, bias=alibi(slopes, queries, keys), causal=True, window=(25, None), scale=0.3, softcap=2.0)

    check_attention(*make_qkv(device, (2, 2), queries, keys, kv_heads=1), attention=ours, formula=plain, with_lse=True)


def test_varlen_func(device):
    bounds, slopes = [0, 20, 27], torch.rand(2, 2, device=device)
    cumulative = torch.tensor(bounds, device=device, dtype=torch.int32)

    def ours(*qkv, **_):
        arguments = *(x.transpose(0, 1) for x in qkv), cumulative, cumulative, cumulative.diff().max(), 20
        out, lse, _ = flash_attn.flash_attn_varlen_func(*arguments, alibi_slopes=slopes, return_attn_probs=True)
        return out.transpose(0, 1), lse

    def plain(*qkv, **_):
        return packed_formula(*qkv, bounds, bounds, bias=alibi(slopes, 20, 20))

    check_attention(*make_qkv(device, (2,), 27), attention=ours, formula=plain, with_lse=True)


@pytest.mark.parametrize("period", [1, 2, 3])
def test_unpadded_func_repeats_its_bias(device, period):
    bounds = [0, 18, 30, 48, 53]
    cumulative = torch.tensor(bounds, device=device, dtype=torch.int32)
    terms = torch.randn(4, 1, 1, 18, device=device), torch.randn(period, 2, 18, 18, device=device)

    def ours(*qkv, bias, **_):
        arguments = *(x.transpose(0, 1) for x in qkv), cumulative, cumulative, 18, 18, *bias
        return flash_attn.flash_attn_unpadded_func(*arguments).transpose(0, 1)

    def plain(*qkv, bias, **_):
        return packed_formula(*qkv, bounds, bounds, bias=bias)

    check_attention(*make_qkv(device, (2,), 53), bias=terms, attention=ours, formula=plain)


def test_unpadded_func_is_causal_from_the_top_left(device):
    q, k = torch.zeros(2, 1, 16, device=device), torch.zeros(5, 1, 16, device=device)
    v, bounds = torch.arange(5.0, device=device).view(5, 1, 1), torch.tensor([[0, 2], [0, 5]], device=device)
    out = flash_attn.flash_attn_unpadded_func(q, k, v, *bounds, 2, 5, causal=True)
    assert out.flatten().tolist() == pytest.approx([0, 0.5])


def test_dmattn_func_keeps_the_top_keys(device):
    bias = torch.randn(1, 2, 1, 40, device=device)
    mask = bias >= bias.topk(12).values[..., -1:]

    def ours(*qkv, bias, mask, **_):
        tensors = (x.transpose(1, 2) for x in qkv)
        return flash_attn.flash_dmattn_func(*tensors, mask, *bias, is_causal=True, softcap=0.0).transpose(1, 2)

    qkv = make_qkv(device, (1, 4), 40, kv_heads=2)
    check_attention(*qkv, bias=bias, mask=mask, causal=True, attention=ours, allow_rounded_out=True)


Q, BOUNDS = torch.ones(2, 5, 4, 8), torch.tensor([0, 5])
PACKED = Q[0], Q[0], Q[0], BOUNDS, BOUNDS, 5, 5
ERRORS = {
    r"k must be \[B, L, H, D\]": lambda: flash_attn.flash_attn_func(Q, Q[0], Q),
    "with H a multiple of Hkv": lambda: flash_attn.flash_attn_func(Q, Q[:, :, :3], Q[:, :, :3]),
    r"alibi_slopes must be \[4\] or \[2, 4\]": lambda: flash_attn.flash_attn_func(Q, Q, Q, alibi_slopes=torch.ones(2)),
    "window_size must be": lambda: flash_attn.flash_attn_func(Q, Q, Q, window_size=3),
    "block_table must be None": lambda: flash_attn.flash_attn_varlen_func(*PACKED, block_table=BOUNDS),
    "attn_bias must broadcast": lambda: flash_attn.flash_attn_unpadded_func(*PACKED, attn_bias=Q),
    r"qkv must be \[B, L, 3, H, D\]": lambda: flash_attn.flash_attn_qkvpacked_func(Q),
    r"kv must be \[total, 2, H, D\]": lambda: flash_attn.flash_attn_varlen_kvpacked_func(Q[0], Q, *PACKED[3:]),
    "max_seqlen_k must be one number": lambda: flash_attn.flash_attn_varlen_func(*PACKED[:6], BOUNDS),
    "attn_mask must be a bool": lambda: flash_attn.flash_dmattn_func(Q, Q, Q, torch.ones(5)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        ERRORS[message]()


@pytest.mark.parametrize("stacked", ["qkv", "kv"])
@pytest.mark.parametrize("varlen", [False, True])
def test_stacked_functions(device, stacked, varlen):
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * varlen}{stacked}packed_func")
    keys, kv_heads = (27, 2) if stacked == "qkv" else (40, 1)
    bounds, slopes = ([0, 20, 27], [0, 20, keys]), torch.rand(1, 2, device=device) / 4
    cumulative = [torch.tensor(own, device=device) for own in bounds]
    sequences = () if not varlen else (cumulative[0], 20) if stacked == "qkv" else (*cumulative, 20, 20)

    def ours(*qkv, **_):
        qkv = [x.transpose(-3, -2) for x in qkv]
        tensors = *qkv[: -len(stacked)], torch.stack(qkv[-len(stacked) :], -3)
        out, lse, _ = function(*tensors, *sequences, 0.0, 0.3, True, (9, -1), 2.0, slopes[0], False, True)
        return out.transpose(-3, -2), lse

    def plain(*qkv, **_):
        options = {"causal": True, "window": (9, None), "scale": 0.3, "softcap": 2.0}
        if not varlen:
            return formula(*qkv, bias=alibi(slopes, 27, keys), **options)
        bias = torch.cat(
            [F.pad(alibi(slopes, *own), (0, 20 - own[1], 0, 20 - own[0])) for own in ((20, 20), (7, keys - 20))]
        )
        return packed_formula(*qkv, *bounds, bias=bias, **options)

    qkv = make_qkv(device, (2,) if varlen else (2, 2), 27, keys, kv_heads=kv_heads)
    check_attention(*qkv, attention=ours, formula=plain, with_lse=True, allow_rounded_out=True)


@pytest.mark.real_plans
def test_stacked_functions_go_warm_as_lengths_change(kernel_device, monkeypatch):
    recordings, record = [], plan._record
    monkeypatch.setattr(plan, "_record", lambda *arguments: recordings.append(arguments) or record(*arguments))
    for total in range(17, 31):
        recordings.clear()
        qkv = torch.randn(total, 3, 1, 16, device=kernel_device)
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 5, total], device=kernel_device), total - 5)
    assert not recordings


@pytest.mark.parametrize("probs", [False, True])
def test_forks_take_return_attn_probs(probs):
    for function, arguments, shape in (
        (flash_attn.flash_attn_unpadded_func, PACKED, (4, 5)),
        (flash_attn.flash_dmattn_func, (Q, Q, Q), (2, 4, 5)),
    ):
        results = function(*arguments, return_attn_probs=probs)
        assert torch.equal(results[0] if probs else results, function(*arguments))
        assert not probs or (results[1].shape, results[2]) == (shape, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["varlen", "varlen_qkvpacked", "unpadded"])
def test_longest_length_may_be_a_tensor_in_one_graph(device, fresh_compiler, name):
    def attend(qkv, bounds, bias):
        longest, slopes = bounds.diff().max(), bias[0, :, 0, 0].abs()
        separate = *qkv.unbind(1), bounds, bounds, longest, longest
        if name == "unpadded":
            return flash_attn.flash_attn_unpadded_func(*separate, attn_bias=bias)
        arguments = separate if name == "varlen" else (qkv, bounds, longest)
        return getattr(flash_attn, f"flash_attn_{name}_func")(*arguments, causal=True, alibi_slopes=slopes)

    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if name == "varlen" else "aot_eager")
    for middle in (20, 24):
        qkv, dout = torch.randn(27, 3, 2, 16, device=device, requires_grad=True), torch.randn(27, 2, 16, device=device)
        arguments = qkv, torch.tensor([0, middle, 27], device=device), torch.randn(1, 2, middle, middle, device=device)
        outs = compiled(*arguments), attend(*arguments)
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out, qkv, dout)) for out in outs])


def test_interface_module_has_the_same_functions():
    from pullback.compat.flash_attn import flash_attn_interface as interface

    assert len(interface.__all__) == 8
    assert all(getattr(interface, name) is getattr(flash_attn, name) for name in interface.__all__)
