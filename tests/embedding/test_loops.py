"""With default arguments, an ordinary loop gives the tables that `nn.Embedding` and torch's optimizers give."""

import pytest
import torch
from loops import MODELS, Habits, check_loop
from tiers import sweep

from pullback.runtime.plan import empty


@pytest.fixture
def stale_scratch(kernel_device, monkeypatch):
    """The backward's buffers start as NaN, as memory that is reused after an overflow does."""

    def stale(*arguments):
        tensor = empty(*arguments)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    for module in ("bwd", "bwd_sort"):
        monkeypatch.setattr(f"pullback.ops.embedding.triton.{module}.empty", stale)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("seeds", [range(24), *sweep(range(24, 150))], ids=str)
def test_pytorch_path(kind, seeds):
    for seed in seeds:
        check_loop(kind, Habits.drawn(seed), torch.device("cpu"))


@pytest.mark.usefixtures("stale_scratch")
@pytest.mark.parametrize("kind", MODELS)
def test_kernels_with_every_habit(kernel_device, kind):
    habits = Habits("Adam", 2, True, "norm", True, "in turn", False, kind == "DLRM", (None, "nan", None))
    check_loop(kind, habits, kernel_device)


@pytest.mark.sweep
@pytest.mark.usefixtures("stale_scratch")
@pytest.mark.parametrize("seed", range(12))
def test_kernels(kernel_device, seed):
    check_loop(list(MODELS)[seed % 3], Habits.drawn(seed), kernel_device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", *sweep("inductor")])
@pytest.mark.parametrize("kind", MODELS)
def test_compiled(kind, backend):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def wrap(model):
        return {"forward": torch.compile(model, fullgraph=True, backend=backend)}

    for seed in range(4):
        check_loop(kind, Habits.drawn(seed), device, wrap=wrap)
