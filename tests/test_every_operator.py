"""What torch's own operators allow, and so each of ours must: a change of the result in place, and export."""

from types import SimpleNamespace

import pytest
import torch
from embedding_oracle import as_batch, holding
from torch.utils.checkpoint import checkpoint

import pullback
from pullback import BlockLayout, functional
from pullback.compat.flash_attn import flash_attn_func

LAYOUT = BlockLayout.sliding_window(32, 16)
ROWS, BLOCKS = (1, 1, 32, 8), (1, LAYOUT.count, 16, 16)


def attend(q, k, bias, sinks):
    out, lse = pullback.attention(q, k, k, bias=bias, mask=bias < 1, sinks=sinks, causal=True, return_lse=True)
    return out + lse[..., None]


# Each with the shapes of its tensors. The backward of these three reads their results.
NOT_LINEAR = {
    "attention": (lambda x: pullback.attention(x, x, x, layout=LAYOUT), ROWS),
    "attention-with-terms": (attend, (2, 5, 8), (1, 7, 8), (5, 7), (2,)),
    "softmax": (lambda x, bias: pullback.sparse_softmax(x, LAYOUT, bias=bias), BLOCKS, (32, 32)),
}
LINEAR = {
    "sdd": (lambda a, b: pullback.sparse_matmul(a, b, LAYOUT, "sdd", trans_b=True), ROWS, ROWS),
    "dsd": (lambda a, b: pullback.sparse_matmul(a, b, LAYOUT, "dsd"), BLOCKS, ROWS),
    "dds": (lambda a, b: pullback.sparse_matmul(a, b, LAYOUT, "dds", trans_a=True), ROWS, BLOCKS),
    "conv1d": (lambda x, w: functional.conv1d(x, w, groups=2), (1, 4, 8), (4, 2, 3)),
    "conv1d-depthwise": (lambda x, w: functional.conv1d(x, w, groups=4), (1, 4, 8), (4, 1, 3)),
    "conv1d-unbatched": (functional.conv1d, (4, 8), (4, 4, 3)),
    "conv_transpose1d": (functional.conv_transpose1d, (1, 4, 8), (4, 2, 3)),
    "conv2d": (functional.conv2d, (1, 2, 4, 4), (2, 2, 3, 3)),
    "unfold": (lambda x: functional.unfold(x, 2), (1, 2, 4, 4)),
    "unfold-pixels": (lambda x: functional.unfold(x, 1), (1, 2, 4, 4)),
    "fold": (lambda x: functional.fold(x, 4, 2), (1, 8, 9)),
}
OPERATORS = NOT_LINEAR | LINEAR


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_same_step(first, second, inputs):
    outs = first(*inputs), second(*inputs)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sin().sum(), inputs)) for out in outs))


def function_and_inputs(name, device):
    function, *shapes = OPERATORS[name]
    return function, tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes)


@pytest.mark.parametrize("name", LINEAR)
def test_results_can_be_changed_in_place(device, name):
    function, inputs = function_and_inputs(name, device)
    assert_same_step(lambda *own: function(*own).relu_(), lambda *own: function(*own).relu(), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", [*NOT_LINEAR, "dds", "conv1d", "fold"])
def test_exported_programs_train(device, name, strict):
    function, inputs = function_and_inputs(name, device)
    assert_same_step(torch.export.export(Calling(function), inputs, strict=strict).module(), function, inputs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_exported_tables_look_up_and_refuse_to_train(device, is_fused, strict):
    tables, batch = holding(device, torch.randn(3, 4)), as_batch(device, [[0, 2], [1]])
    if is_fused:
        pullback.optim.SGD(tables)
    out = torch.export.export(tables, tuple(batch), strict=strict).module()(*batch)
    assert torch.equal(out, tables(*batch))
    with pytest.raises(NotImplementedError, match="cannot train them"):
        out.sum().backward()


def test_the_handle_of_another_process_is_refused():
    tables, batch = holding("cpu", torch.randn(3, 4)), as_batch("cpu", [[0]])
    with pytest.raises(RuntimeError, match="needs that module in its process"):
        torch.ops.pullback.embedding_forward(
            torch.tensor(0), [tables["t"].weight], [1, 4], torch.float32, *batch, None, []
        )


def attend_under_masks(x, bias):
    return pullback.attention(x, x, x, bias=bias, mask=(bias < 1, bias[0] > -1, bias.mT > -2), window=(70, None))


def attend_in_sequences(x, bias):
    cu_seqlens, rows = torch.tensor([0, x.shape[1]]), x.transpose(0, 1)
    sequences = cu_seqlens, cu_seqlens, x.shape[1], x.shape[1]
    return pullback.attention_varlen(rows, rows, rows, *sequences, bias=bias, mask=bias < 1)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [attend_under_masks, attend_in_sequences])
def test_exported_attention_takes_any_length(device, function, strict):
    def inputs(length):
        shapes = (2, length, 8), (length, length)
        return tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes)

    length = torch.export.Dim("length")
    dynamic = {"inputs": ({1: length}, {0: length, 1: length})}
    exported = torch.export.export(Calling(function), inputs(6), dynamic_shapes=dynamic, strict=strict).module()
    for count in (3, 21, 70):
        assert_same_step(exported, function, inputs(count))


def attend_in_flash_attn(x):
    return flash_attn_func(*[x.transpose(1, 2).half()] * 3).transpose(1, 2).float()


SETTINGS = SimpleNamespace(scale=0.25, softcap=2.0)
WITH_FLOATS = {
    "defaults": lambda x: pullback.attention(x, x, x),
    "attributes": lambda x: pullback.attention(x, x, x, scale=SETTINGS.scale, softcap=SETTINGS.softcap),
    "sdpa": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "flash_attn": attend_in_flash_attn,
    "softmax": lambda x: pullback.sparse_softmax(x, LAYOUT),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_FLOATS)
def test_checkpointed_layers_compile_with_dynamic_floats(name, fresh_compiler):
    def model(x):
        for _ in range(2):
            x = checkpoint(WITH_FLOATS[name], x, use_reentrant=False)
        return x

    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    assert_same_step(compiled, model, (torch.randn(BLOCKS, requires_grad=True),))
