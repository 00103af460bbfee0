"""A wheel and a git URL install, and work outside the checkout, with Triton and without."""

import os
import subprocess
import sys

import pytest
from pages import ROOT, snippets_of

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def built_wheel(folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the last commit."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("source", "with_triton"), [(built_wheel, False), pytest.param(git_url, True, marks=pytest.mark.sweep)]
)
def test_installed_package_works(source, with_triton, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, source(tmp_path))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    if not with_triton:
        (site / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
        outside["env"]["CUDA_VISIBLE_DEVICES"] = ""

    script = "\n".join([*snippets_of(ROOT / "README.md"), "print(pullback.__file__)"])
    assert run(sys.executable, "-c", script, **outside).splitlines()[-1] == str(site / "pullback" / "__init__.py")
    assert (site / "pullback" / "py.typed").exists()
    report = run(sys.executable, site / "bin" / "pullback", "bench", "--quick", **outside)
    assert "fold-small" in report
    assert with_triton or "triton not installed" in report


def test_torchrec_is_imported_only_for_its_sharders():
    script = """
import sys
import pullback.compat.torchrec
assert not {"torchrec", "fbgemm_gpu"} & set(sys.modules)
sys.modules["torchrec"] = None  # as if it were not installed
try:
    from pullback.compat.torchrec import EmbeddingBagCollectionSharder
except ModuleNotFoundError as error:
    print(error)
"""
    assert "needs torchrec 1.6" in run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(ROOT / "src")})
