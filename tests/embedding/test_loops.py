"""With default arguments, an ordinary loop gives the tables that `nn.Embedding` and torch's optimizers give."""

import pytest
import torch
from loops import MODELS, Habits, check_loop
from tiers import sweep


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("seeds", [range(24), *sweep(range(24, 150))], ids=str)
def test_pytorch_path(kind, seeds):
    for seed in seeds:
        check_loop(kind, Habits.drawn(seed), torch.device("cpu"))


@pytest.mark.parametrize("kind", MODELS)
def test_kernels_with_every_habit(kernel_device, kind):
    habits = Habits("Adam", 2, True, "norm", True, "in turn", False, kind == "DLRM", (None, "nan", None))
    check_loop(kind, habits, kernel_device)


@pytest.mark.sweep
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
