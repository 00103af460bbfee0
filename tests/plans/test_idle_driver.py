"""Launches get through Triton's real launcher, which neither the interpreter nor compiling alone reaches.

Some arguments compile and then fail there, and a plan calls it more directly than a first launch does.
"""

import multiprocessing
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import idle_launches
import plan_workloads
import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="needs cc, and no GPU")

# The launches of a step, and the most calls of pullback's Python functions.
STEPS = {"attention": (6, 24), "sm90": (4, 40), "depthwise": (6, 28), "sparse": (2, 36), "decoding": (2, 12)}


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    source, library = (
        Path(idle_launches.__file__).with_name("idle_cuda.c"),
        tmp_path_factory.mktemp("cuda") / "libcuda.so.1",
    )
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    library.with_suffix("").symlink_to(library)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), idle_launches.start, (library.parent,)
    ) as process:
        yield lambda *arguments: process.submit(*arguments).result()


@pytest.mark.parametrize("name", STEPS)
def test_a_warm_step_makes_its_launches_in_few_python_calls(idle, name):
    first, warm, calls = idle(idle_launches.count, getattr(plan_workloads, name))
    assert first == warm == STEPS[name][0]
    assert len(calls) <= STEPS[name][1], calls


def test_embeddings_reach_the_driver(idle):
    first, second = idle(idle_launches.count_embeddings)
    assert first == second >= 2


def test_launch_hooks_see_warm_launches(idle):
    names = ["pullback_sparse_softmax_fwd", "pullback_sparse_softmax_bwd"]
    assert idle(idle_launches.hooked_names, plan_workloads.sparse) == names * 2
