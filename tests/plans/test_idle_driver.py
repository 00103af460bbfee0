"""Launches get through Triton's real launcher, which neither the interpreter nor compiling alone reaches.

Some arguments compile and then fail there, and a script's replay calls it more directly than a first launch does.
"""

import multiprocessing
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import idle_launches
import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="needs cc, and no GPU")


def test_first_launches_and_replays_reach_the_driver(tmp_path):
    source, library = Path(__file__).with_name("idle_cuda.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    (tmp_path / "libcuda.so").symlink_to(library)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for family in idle_launches.ARGUMENTS:
            first, second = process.submit(idle_launches.count, tmp_path, family).result()
            assert first == second >= 2, family
