import copy
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import formula

import pullback
from pullback.compat.deepspeed import (
    BigBirdSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    MatMul,
    Softmax,
    SparseSelfAttention,
    _layout_cache,
)

LAYOUT = torch.tensor([[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [1, 1, 0]]])
MODES = list(itertools.product(("add", "mul"), repeat=2))


def by_element(layout):
    return layout.bool().repeat_interleave(16, -1).repeat_interleave(16, -2)


def compressed(dense, layout):
    return dense.unflatten(-1, (-1, 16)).unflatten(-3, (-1, 16)).transpose(-2, -3)[:, layout.bool()]


def assert_same_function(ours, plain, *inputs):
    """The result and every gradient, against `plain` in float64."""
    results = []
    for function, dtype in ((ours, None), (plain, torch.float64)):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        cotangent = torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(out.dtype)
        results.append([x.double() for x in (out, *torch.autograd.grad(out, leaves, cotangent))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def mask_with_zeros(*shape, device="cpu"):
    return torch.randn(shape, device=device) * (torch.rand(shape, device=device) < 0.8)


def as_bias(mask, mode):
    return mask if mode == "add" else torch.zeros_like(mask).masked_fill(mask == 0, -math.inf)


def probe(module, heads=2, length=32):
    """The mean index of the keys that each head's first query sees."""
    zeros = torch.zeros(1, heads, length, 1)
    return module(zeros, zeros, zeros + torch.arange(length)[:, None])[0, :, 0, 0].round(decimals=2).tolist()


def diagonal_attention():
    return SparseSelfAttention(LocalSlidingWindowSparsityConfig(2, num_sliding_window_blocks=1), max_seq_length=64)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_attention_from_matmul_and_softmax(device):
    scores, softmax, mix = MatMul(LAYOUT, 16, "sdd", trans_b=True), Softmax(LAYOUT, 16), MatMul(LAYOUT, 16, "dsd")
    q, k, v, rpe = (torch.randn(1, 2, *shape, device=device) for shape in ((32, 16), (48, 16), (48, 16), (32, 48)))
    padding = torch.arange(48, device=device)[None] < 40
    assert_same_function(
        lambda q, k, v, rpe: mix(softmax(scores(q, k), 0.25, rpe, padding, key_padding_mask_mode="mul"), v),
        lambda q, k, v, rpe: formula(q, k, v, rpe, (by_element(LAYOUT).to(device), padding))[0],
        *(q, k, v, rpe),
    )


@pytest.mark.parametrize("modes", MODES, ids="-".join)
def test_softmax(modes):
    padding, pairs = mask_with_zeros(3, 48), mask_with_zeros(32, 48)

    def plain(x, rpe):
        scores = 0.5 * x + rpe + as_bias(padding, modes[0])[:, None, None] + as_bias(pairs, modes[1])
        powers = scores.exp() * by_element(LAYOUT)
        return compressed(powers / powers.sum(-1, keepdim=True).clamp(min=1e-100), LAYOUT)

    def ours(x, rpe):
        return Softmax(LAYOUT, 16)(compressed(x, LAYOUT), 0.5, rpe, padding, pairs, *modes)

    assert_same_function(ours, plain, *torch.randn(2, 3, 2, 32, 48))


def test_softmax_overwrites_nothing():
    x, cotangent = originals = torch.randn(2, 1, 5, 16, 16)
    copies = originals.clone()
    Softmax(LAYOUT, 16)(x.requires_grad_()).backward(cotangent)
    assert torch.equal(originals, copies)


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product((False, True), repeat=2)))
def test_matmul(mode, trans_a, trans_b):
    layout = torch.tensor([[[1, 1], [0, 1]], [[0, 0], [1, 0]]])

    def ours(*operands):
        a, b = (compressed(x, layout) if kind == "s" else x for x, kind in zip(operands, mode[1:], strict=True))
        return MatMul(layout, 16, mode, trans_a, trans_b)(a, b)

    def plain(*operands):
        a, b = (x * by_element(layout) if kind == "s" else x for x, kind in zip(operands, mode[1:], strict=True))
        product = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        return compressed(product, layout) if mode == "sdd" else product

    assert_same_function(ours, plain, *torch.randn(2, 2, 2, 32, 32))


def test_matmul_with_fewer_axes():
    layout = torch.tensor([[1, 0], [1, 1]])
    blocks = MatMul(layout, 16, "sdd")(torch.ones(32, 48), torch.ones(48, 32))
    assert torch.equal(blocks, torch.full((3, 16, 16), 48.0))
    rows = MatMul(layout, 16, "dsd")(blocks, torch.ones(32, 5))
    assert rows.shape == (1, 32, 5)
    assert rows[0, ::16, 0].tolist() == [48 * 16, 48 * 32]


def test_operator_errors():
    softmax, x = Softmax(LAYOUT, 16), torch.zeros(3, 5, 16, 16)
    assert (softmax.num_blocks, softmax.spdims, softmax.block) == (5, (2, 2, 3), 16)
    for options, error, message in [
        ({"x": torch.zeros(3, 2, 32, 48)}, ValueError, r"\[B, 5, 16, 16\].* but got \[3, 2, 32, 48\]"),
        ({"rpe": x}, ValueError, r"rpe must broadcast to .*\[3, 2, 32, 48\], but got \[3, 5, 16, 16\]"),
        ({"rpe": torch.zeros(32, 48).long()}, TypeError, "rpe must be float16"),
        ({"key_padding_mask": torch.zeros(2, 48)}, ValueError, r"key_padding_mask .*\[3, 48\], but got \[2, 48\]"),
        ({"attn_mask": torch.zeros(48, 32)}, ValueError, r"attn_mask .*\[32, 48\].* but got \[48, 32\]"),
        ({"attn_mask": torch.zeros(32, 48, device="meta")}, ValueError, "attn_mask must be on"),
        ({"attn_mask_mode": "and"}, ValueError, "attn_mask_mode must be 'add' or 'mul'"),
    ]:
        with pytest.raises(error, match=message):
            softmax(**{"x": x} | options)
    with pytest.raises(ValueError, match="block must be 16, 32, 64 or 128, but got 8"):
        Softmax(LAYOUT, 8)
    with pytest.raises(ValueError, match="layout must hold only 0 and 1"):
        MatMul(2 * LAYOUT, 16, "sdd")
    with pytest.raises(NotImplementedError, match="but got 'ssd'"):
        MatMul(LAYOUT, 16, "ssd")
    with pytest.raises(ValueError, match="b must have two to four axes"):
        MatMul(LAYOUT, 16, "dsd")(x, torch.zeros(1, 3, 2, 48, 4))


def check_self_attention(device, modes, batch):
    config = FixedSparsityConfig(2, 16, True, num_local_blocks=2, num_different_global_patterns=2)
    module = SparseSelfAttention(config, *modes, max_seq_length=64).to(device)
    kept = by_element(module.master_layout[:, :3, :3])
    padding, pairs = mask_with_zeros(batch, 1, 1, 48, device=device), mask_with_zeros(1, 1, 48, 48, device=device)
    biases = as_bias(padding, modes[0]), as_bias(pairs, modes[1])
    assert_same_function(
        lambda q, k, v, rpe: module(q, k, v, rpe, padding, pairs),
        lambda q, k, v, rpe: formula(q, k, v, (rpe, *biases), kept)[0],
        *torch.randn(3, batch, 2, 48, 16, device=device),
        torch.randn(batch, 2, 48, 48, device=device),
    )


def test_self_attention(device):
    check_self_attention(device, ("add", "mul"), batch=1)


@pytest.mark.parametrize("modes", MODES, ids="-".join)
def test_self_attention_modes(modes):
    check_self_attention("cpu", modes, batch=2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_add_mode_refuses_a_mask_of_zeros_and_ones(dtype):
    with pytest.raises(TypeError, match="key_padding_mask must be a float tensor under key_padding_mask_mode='add'"):
        diagonal_attention()(*torch.randn(3, 1, 2, 32, 4), key_padding_mask=torch.ones(1, 32, dtype=dtype))
    with pytest.raises(TypeError, match="attn_mask_mode='add'"):
        Softmax(LAYOUT, 16)(torch.zeros(1, 5, 16, 16), attn_mask=torch.ones(32, 48, dtype=dtype))


def test_default_fixed_pattern_at_4096():
    module = SparseSelfAttention(FixedSparsityConfig(4), max_seq_length=4096)
    assert probe(module, 4, 4096) == pytest.approx([1979.7985] * 4, abs=0.01)


def test_helpers_for_subclasses():
    module, (q, k, v) = diagonal_attention(), torch.randn(3, 1, 2, 32, 4)
    scores, mix, softmax = module.get_ops(2, 32)
    assert module.get_ops(2, 32)[0] is scores
    torch.testing.assert_close(mix(softmax(scores(q, k), 0.5), v), module(q, k.mT, v))
    assert torch.equal(module.get_layout(32), torch.eye(2).long().expand(2, 2, 2))
    assert module.transpose_mask_for_sparse(torch.half, torch.ones(1, 1, 1, 32), True).shape == (1, 32)


def test_modules_do_not_share_layouts():
    assert probe(diagonal_attention()) == [7.5, 7.5]
    assert probe(SparseSelfAttention(DenseSparsityConfig(2), max_seq_length=64)) == [15.5, 15.5]


def load(module, layout, **options):
    module.load_state_dict({"master_layout": layout}, **options)


CHANGES = {
    "load": load,
    "load by assigning": lambda module, layout: load(module, layout, assign=True),
    "assign": lambda module, layout: setattr(module, "master_layout", layout),
    "assign data": lambda module, layout: setattr(module.master_layout, "data", layout),
    "write": lambda module, layout: module.master_layout.copy_(layout),
    "write data": lambda module, layout: module.master_layout.data.copy_(layout),
    "write a buffer's data": lambda module, layout: next(module.buffers()).data[1].copy_(layout[1]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("inference", [False, True])
def test_changes_of_the_master_layout_take_effect(change, inference, monkeypatch):
    monkeypatch.setattr(_layout_cache.LayoutCache, "_differs_on_host", lambda *_: False)  # as on a GPU
    with torch.inference_mode(inference):
        module = diagonal_attention()
        assert probe(module) == [7.5, 7.5]
        layout = module.state_dict()["master_layout"].clone()
        assert (layout.dtype, layout.shape) == (torch.int64, (2, 4, 4))
        layout[1, 0, 1] = 1
        CHANGES[change](module, layout)
        assert probe(module) == [7.5, 15.5]


def test_a_write_through_numpy_takes_effect():
    module = diagonal_attention()
    blocks = module.master_layout.numpy()
    assert probe(module) == [7.5, 7.5]
    blocks[1, 0, 1] = 1
    assert probe(module) == [7.5, 15.5]


@pytest.mark.gpu
def test_a_write_through_data_takes_effect_on_a_gpu():
    module = diagonal_attention().cuda()
    data = module.master_layout.data
    with torch.device("cuda"):
        assert probe(module) == [7.5, 7.5]
        data[1, 0, 1] = 1
        assert probe(module) == [7.5, 15.5]


def test_the_master_layout_is_saved_and_exported_as_a_plain_tensor():
    module, qkv = diagonal_attention(), tuple(torch.randn(3, 1, 2, 32, 4))
    expected = module(*qkv)
    saved = module.state_dict()["master_layout"], pickle.loads(pickle.dumps(module.master_layout))
    assert {type(x) for x in saved} == {torch.Tensor}
    assert torch.equal(torch.export.export(module, qkv).module()(*qkv), expected)


@pytest.mark.parametrize("first", ["cpu", "meta"])
def test_to_empty_keeps_the_pattern(first):
    assert probe(diagonal_attention().to(first).to_empty(device="cpu")) == [7.5, 7.5]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent(duplicate):
    module = diagonal_attention()
    probe(module)
    other = duplicate(module).to(torch.float16)
    assert probe(other) == [7.5, 7.5]
    other.master_layout.fill_(1)
    assert (probe(module), probe(other)) == ([7.5, 7.5], [15.5, 15.5])


def test_built_on_meta_and_loaded():
    with torch.device("meta"):
        module = diagonal_attention().to("meta")
    load(module.to_empty(device="cpu"), torch.ones(2, 4, 4).long())
    assert probe(module) == [15.5, 15.5]


def test_layouts_are_built_once_and_bounded(monkeypatch):
    module = diagonal_attention()
    monkeypatch.setattr(_layout_cache, "MAX_LENGTHS", 2)
    monkeypatch.setattr(_layout_cache, "BlockLayout", build := mock.Mock(wraps=_layout_cache.BlockLayout))
    monkeypatch.setattr(_layout_cache, "checked_blocks", read := mock.Mock(wraps=_layout_cache.checked_blocks))
    builds = []
    for length in (16, 32, 16, 48, 16, 32):
        probe(module, length=length)
        builds.append(build.call_count)
    assert (builds, read.call_count) == ([1, 2, 2, 3, 3, 4], 1)


def test_takes_the_first_ranks_layout_once(process_group):
    module = SparseSelfAttention(BigBirdSparsityConfig(2), max_seq_length=128)
    with mock.patch.object(dist, "broadcast", side_effect=lambda layout, src: layout.fill_(1)) as broadcast:
        assert probe(module, length=128) == probe(module, length=128) == [63.5, 63.5]
    broadcast.assert_called_once_with(mock.ANY, src=0)
    assert module.master_layout.all()


def test_ddps_broadcast_of_buffers_causes_no_read(process_group):
    module = diagonal_attention()
    module.unused = torch.nn.Parameter(torch.zeros(1))
    wrapper = torch.nn.parallel.DistributedDataParallel(module)
    probe(wrapper)
    with mock.patch.object(_layout_cache, "checked_blocks", wraps=_layout_cache.checked_blocks) as read:
        assert probe(wrapper) == probe(wrapper) == [7.5, 7.5]
        read.assert_not_called()
    module.master_layout.fill_(1)
    assert probe(wrapper) == [15.5, 15.5]


def test_one_write_is_not_taken_for_ddps_broadcast(process_group, monkeypatch):
    """Releases of torch differ in whether that broadcast moves a buffer's version."""
    monkeypatch.setattr(_layout_cache.LayoutCache, "_differs_on_host", lambda *_: False)  # as on a GPU
    module = diagonal_attention()
    module.unused = torch.nn.Parameter(torch.zeros(1))
    wrapper = torch.nn.parallel.DistributedDataParallel(module)
    assert probe(wrapper) == probe(wrapper) == [7.5, 7.5]
    module.master_layout.fill_(1)
    assert probe(wrapper) == [15.5, 15.5]


def test_explain_neither_broadcasts_nor_changes_the_module(process_group):
    with torch.inference_mode():
        module = diagonal_attention()
    master = module.master_layout
    with mock.patch.object(dist, "broadcast") as broadcast:
        pullback.explain(module, *torch.zeros(3, 1, 2, 32, 4))
        assert not broadcast.called and module.master_layout is master and not module._corners.layouts
        assert probe(module) == [7.5, 7.5]
        broadcast.assert_called_once()


def test_compiled(fresh_compiler):
    module, padding = diagonal_attention(), torch.randn(1, 48)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")

    def check(length):
        kept, mask = by_element(module.get_layout(length)), padding[:, :length].clone()
        assert_same_function(
            lambda *qkv: compiled(*qkv, key_padding_mask=mask),
            lambda *qkv: formula(*qkv, mask, kept)[0],
            *torch.randn(3, 1, 2, length, 4),
        )

    probe(module, length=32), probe(module, length=48)
    check(32)
    check(48)
    load(module, torch.ones(2, 4, 4).long())
    assert probe(torch.compile(module, fullgraph=True, backend="eager")) == [15.5, 15.5]
    assert probe(torch.compile(module, backend="eager"), length=64) == [31.5, 31.5]


def test_self_attention_errors():
    module, q = diagonal_attention(), torch.zeros(1, 2, 32, 4)
    for shape, message in [
        ((1, 3, 32, 4), "sparsity_config's 2 heads, but has 3"),
        ((1, 2, 40, 4), "query's length must be a multiple of block, 16, but got 40"),
        ((1, 2, 80, 4), "at most max_seq_length, 64, but got 80"),
        ((2, 32, 4), r"query must be \[B, H, L, D\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            module(*torch.zeros(3, *shape))
    with pytest.raises(NotImplementedError, match="key and value must have query's shape"):
        module(q, q[:, :, :16], q[:, :, :16])
    with pytest.raises(TypeError, match="value must have query's dtype"):
        module(q, q, q.half())
    with pytest.raises(ValueError, match=r"key_padding_mask must be \[B, N\], \[1, 32\], but got \[1, 1, 32, 32\]"):
        module(q, q, q, key_padding_mask=torch.zeros(1, 1, 32, 32))
    with pytest.raises(ValueError, match="block must be 16, 32, 64 or 128"):
        SparseSelfAttention(FixedSparsityConfig(2, block=8))
    with pytest.raises(ValueError, match="max_seq_length must be a multiple of block"):
        SparseSelfAttention(FixedSparsityConfig(2), max_seq_length=100)
    with pytest.raises(ValueError, match="key_padding_mask_mode must be"):
        SparseSelfAttention(FixedSparsityConfig(2), "multiply")
