"""What only a GPU can show: real tiles, equal bits, tensors past 2**31 elements, graphs and memory."""

import pytest
import torch
from conv_oracle import check_convolution, check_dgrad, laid_out
from precision import fp32_precision

import pullback
from pullback import functional
from pullback.bench import timing
from pullback.ops.conv.dispatch import DISPATCHER

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "layer",
    [((3, 200, 15, 13), 136, (3, 3), 1, 1), ((3, 72, 30, 32), 64, (4, 4), 2, 1), ((5, 3, 67, 64), 64, (7, 7), 2, 3)],
)
def test_real_tiles(layer, last, dtype):
    with DISPATCHER.override("triton"):
        check_dgrad(GPU, *layer, last=last, dtype=dtype)


@pytest.mark.parametrize("layer", [((3, 200, 15, 13), 136, (3, 3), 1, 1), ((3, 72, 30, 31), 64, (3, 3), 2, 1)])
def test_layers_that_go_to_cudnn(layer):
    check_dgrad(GPU, *layer, last=True, dtype=torch.bfloat16)
    check_convolution(GPU, *layer, 1, 1, [True] * 3, torch.bfloat16)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("shape", "kernel_size", "stride"), [((5, 40, 29, 31), 7, 1), ((3, 128, 32, 32), 3, 2)])
def test_real_depthwise_tiles(shape, kernel_size, stride, last):
    check_convolution(
        GPU, shape, shape[1], (kernel_size,) * 2, stride, kernel_size // 2, 1, shape[1], [last] * 3, torch.bfloat16
    )


def test_tf32_follows_torch():
    dy, w = torch.randn(2, 64, 8, 8, device=GPU), torch.randn(64, 64, 1, 1, device=GPU)
    exact, errors = pullback.conv_backward_data(dy.double(), w.double(), (8, 8)), []
    for precision in ("ieee", "tf32"):
        with fp32_precision(torch.backends.cudnn.conv, precision):
            errors.append(((pullback.conv_backward_data(dy, w, (8, 8)) - exact).norm() / exact.norm()).item())
    assert errors[0] < 1e-6 < errors[1] < 2e-3


@pytest.mark.parametrize("groups", [1, 16])
def test_misaligned_views_repeat_and_replay(groups):
    x = torch.randn(8 * 16 * 20 * 20 + 1, device=GPU, dtype=torch.float16)[1:].view(8, 20, 20, 16).movedim(-1, 1)
    w = torch.randn(16, 16 // groups, 3, 3, device=GPU, dtype=torch.float16)

    def step(x):
        leaves = [x.detach().requires_grad_(), w.detach().requires_grad_()]
        y = functional.conv_transpose2d(*leaves, stride=2, groups=groups)
        return [y.detach(), *(torch.autograd.grad(y, leaves, y.detach()) if groups > 1 else ())]

    step(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(x), rtol=0, atol=0)
    torch.testing.assert_close(replayed, step(x.clone()), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("groups", [1, 16])
def test_dgrad_past_2_31_elements(groups):
    dy = torch.zeros(33, 1024, 1024, 16, device=GPU, dtype=torch.float16).movedim(-1, 1)
    dy[-1, -1, -1, -1] = 3
    w = torch.ones(16, 16 // groups, 2, 2, device=GPU, dtype=torch.float16, requires_grad=groups > 1)
    dx = pullback.conv_backward_data(dy.requires_grad_(groups > 1), w, (2048, 2048), 2, groups=groups)
    assert dx.numel() > 2**31
    assert (dx[-1, -1, -2:, -2:] == 3).all()
    assert dx.detach().sum(dtype=torch.float32) == 12 * 16 // groups
    if groups > 1:
        ddy, dw = torch.autograd.grad(dx, (dy, w), dx.detach())
        assert (ddy[-1, -1, -1, -1], dw.sum()) == (12, 36)


def test_columns_past_2_31_elements():
    x = torch.zeros(1, 1, 2**30 - 5, device=GPU, dtype=torch.float16)
    x[..., -3:] = torch.tensor([1, 2, 3], device=GPU)
    columns = functional.unfold(x, (3,))
    assert columns[0, :, -1].tolist() == [1, 2, 3]
    assert functional.fold(columns, x.shape[2:], (3,))[0, 0, -4:].tolist() == [0, 3, 4, 3]


def test_scratch_stays_within_an_fp32_result():
    dy, w = (torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in ((32, 64, 56, 56), (64, 3, 7, 7)))
    scratch, _ = timing.memory_mib(lambda: [pullback.conv_backward_data(dy, w, (112, 112), 2, 3)])
    assert scratch <= 4 * 32 * 3 * 112 * 112 / timing.MIB + 1


def test_new_sizes_compile_little():
    from triton import knobs

    w, compiled = laid_out(torch.randn(32, 32, 3, 3, device=GPU, dtype=torch.bfloat16), True), []

    def run(samples, size):
        dy = laid_out(torch.randn(samples, 32, size, size + 1, device=GPU, dtype=torch.bfloat16), True)
        pullback.conv_backward_data(dy, w, (size, size + 1), padding=1)

    run(3, 9)
    knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
    try:
        for size in range(10, 50):
            run(size + 5, size)
    finally:
        knobs.runtime.jit_post_compile_hook = None
    assert len(compiled) <= 2  # a size that fills its cells needs one bounds check fewer
