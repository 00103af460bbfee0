"""A layout that release 4087d2a pickled still loads."""

import subprocess
import sys
from pathlib import Path

import torch

from pullback import BlockLayout

FILE = Path(__file__).parents[1] / "stored" / "4087d2a" / "modules" / "block_layout.pt"


def test_it_loads_as_a_safe_global():
    with torch.serialization.safe_globals([BlockLayout]):
        assert torch.load(FILE) == BlockLayout([[1, 0], [1, 1]], 16)


def test_it_loads_in_a_process_that_has_not_imported_pullback():
    code = (
        "import sys, torch; sys.path[:] = sys.argv[2:]; assert torch.load(sys.argv[1], weights_only=False).count == 3"
    )
    subprocess.run([sys.executable, "-c", code, FILE, *sys.path], check=True)
