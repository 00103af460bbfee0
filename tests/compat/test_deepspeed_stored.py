"""Whole objects that release 4087d2a pickled still load, and give what they gave."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

STORED = Path(__file__).parents[1] / "stored" / "4087d2a" / "modules"


@pytest.mark.parametrize("name", ["sparse_self_attention", "matmul", "softmax"])
def test_it_loads_and_is_saved_under_the_same_names(name):
    function, inputs, expected = stored = torch.load(STORED / f"{name}.pt", weights_only=False)
    torch.testing.assert_close(function(*inputs), expected)
    torch.save(stored, again := io.BytesIO())
    again.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint
    assert set(names(again)) == set(names(STORED / f"{name}.pt"))


def test_a_loaded_module_follows_its_master_layout():
    module, (q, k, v), _ = torch.load(STORED / "sparse_self_attention.pt", weights_only=False)
    module(q, k, v)
    module.master_layout.fill_(1)
    torch.testing.assert_close(module(q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v))


def test_it_loads_in_a_process_that_has_not_imported_pullback():
    code = "import sys, torch; sys.path[:] = sys.argv[2:]; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", code, STORED / "sparse_self_attention.pt", *sys.path], check=True)
