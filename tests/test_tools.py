"""`torch.export` at any size, `FlopCounterMode`, and the CUDA graphs of `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from dynamic_cases import CONV, EMBEDDING, EXAMPLE, LAYOUT, OTHERS, SPARSE, Case
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import pullback
from pullback import functional

CASES = SPARSE | CONV | EMBEDDING
LEAST = {"b": 2, "m": 5, "n": 7}


def exported(case, module, strict=False):
    """No size has an upper bound."""
    shapes = {"inputs": case.axes(lambda name: torch.export.Dim(name, min=LEAST[name]))}
    return torch.export.export(module, case.inputs(EXAMPLE), dynamic_shapes=shapes, strict=strict).module()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_exported_programs_take_any_size(name, strict):
    program = exported(case := CASES[name], module := case.module(), strict)
    for sizes in OTHERS:
        inputs = case.inputs(sizes)
        torch.testing.assert_close(program(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("case", "fitting", "unfit"),
    [
        (Case(lambda x, y: functional.fold(x, (y.shape[0],), (2,)), [(1, 2, "m"), ("n",)]), (8, 9), (8, 11)),
        (
            Case(lambda own, x, y: own(x.long() * 0, y.long() * 0), [("n",), ("n",)], EMBEDDING["pooled"].state),
            (0, 10),
            (0, 9),
        ),
    ],
    ids=["fold", "lookup"],
)
def test_exported_programs_check_their_sizes(case, fitting, unfit):
    program = exported(case, module := case.module())
    inputs = case.inputs(dict(zip("mn", fitting, strict=True)))
    torch.testing.assert_close(program(*inputs), module(*inputs))
    with pytest.raises(ValueError, match=r"(input|offsets) must have"):
        program(*case.inputs(dict(zip("mn", unfit, strict=True))))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_input_size_must_fit(strict):
    class Gradient(torch.nn.Module):
        def forward(self, dy, x):
            return pullback.conv_backward_data(dy, torch.ones(2, 2, 3), x.shape, 2, 1)

    dynamic = [{2: torch.export.Dim(name)} for name in "mn"]
    inputs = torch.ones(1, 2, 4), torch.ones(1, 2, 8)
    program = torch.export.export(Gradient(), inputs, dynamic_shapes=dynamic, strict=strict).module()
    assert program(torch.ones(1, 2, 5), torch.ones(1, 2, 9)).shape == (1, 2, 9)
    for size in (8, 11):
        with pytest.raises(RuntimeError, match="input_size does not fit grad_output"):
            program(torch.ones(1, 2, 5), torch.ones(1, 2, size))


def test_a_batch_size_may_depend_on_the_data():
    def attend(x, v):
        x = x[x[:, 0, 0, 0] > 0]
        return pullback.sparse_matmul(pullback.sparse_softmax(x, LAYOUT, bias=(x, v[0, 0, :, 0])), v, LAYOUT, "dsd")

    case = Case(attend, [(6, LAYOUT.count, 16, 16), (1, 2, 48, 8)])
    program, inputs = torch.export.export(case.module(), case.inputs({})).module(), case.inputs({})
    torch.testing.assert_close(program(*inputs), attend(*inputs))


def flops_of(function, *shapes, device="cpu"):
    """Of the forward, and of the backward."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        out = function(*leaves)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_flops_of_convolutions(device, name):
    def count(library, groups):
        function = getattr(library, name)
        return flops_of(
            lambda x, w: function(x, w, None, 2, groups=groups), (2, 4, 5, 6), (4, 4 // groups, 3, 2), device=device
        )

    assert count(functional, 1) == count(F, 1)
    # torch leaves the groups out of a weight's gradient.
    assert count(functional, 4) == (forward := count(F, 4)[0], 2 * forward)


def test_flops_of_attention(device):
    def torchs(queries, keys, batch=1):
        shapes = (batch, 4, queries, 8), (batch, 4, keys, 8), (batch, 4, keys, 16)
        return sdpa_flop_count(*shapes), sdpa_backward_flop_count((batch, 4, queries, 16), *shapes)

    def varlen(*qkv):
        return pullback.attention_varlen(*qkv, torch.tensor([0, 2, 5]), torch.tensor([0, 6, 7]), 3, 6)

    assert flops_of(pullback.attention, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16), device=device) == torchs(5, 7, 2)
    expected = tuple(map(sum, zip(torchs(2, 6), torchs(3, 1), strict=True)))
    assert flops_of(varlen, (5, 4, 8), (7, 2, 8), (7, 2, 16), device=device) == expected


def with_a_layout(q, k, layout):
    scores = pullback.sparse_matmul(q.sin(), k, layout, "sdd", trans_b=True)
    weights = layout.compress(layout.to_dense(pullback.sparse_softmax(scores, layout)))
    out = pullback.sparse_matmul(weights, k, layout, "dsd").cos() + pullback.attention(q * 2, k, k, layout=layout)
    return pullback.attention(out, k, k).sin()


def test_only_calls_with_a_layout_stay_outside_graphs(fresh_compiler):
    """Meta tensors stand for a GPU's."""
    calls = []

    def compiler(graph, inputs):
        for node in graph.graph.nodes:
            if getattr(node.target, "namespace", None) == "pullback":
                has_layout = any(getattr(own.meta["val"], "is_cpu", False) for own in node.all_input_nodes)
                calls.append((has_layout, torch.Tag.cudagraph_unsafe in node.target.tags))
        return make_boxed_func(graph)

    q, k = (torch.empty(1, 2, length, 8, device="meta", requires_grad=True) for length in (32, 48))
    compiled = torch.compile(with_a_layout, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    compiled(q, k, LAYOUT).sum().backward()
    assert set(calls) == {(True, True), (False, False)} and calls.count((False, False)) == 2


@pytest.mark.gpu
def test_reduce_overhead_with_layouts(fresh_compiler):
    """Each layout's first use is compiled, and the second has the first one's shapes."""
    compiled = torch.compile(with_a_layout, fullgraph=True, mode="reduce-overhead")
    layouts = [pullback.BlockLayout(blocks, 16) for blocks in ([[1, 0, 1], [0, 1, 0]], [[0, 1, 0], [1, 0, 1]])]
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        leaves = [torch.randn(2, 1, length, 16, device="cuda", requires_grad=True) for length in (32, 48)]
        outs = [function(*leaves, layouts[step // 3 % 2]) for function in (compiled, with_a_layout)]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.mean(), leaves)) for out in outs))
