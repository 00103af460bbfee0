"""The Python in the docs runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet_runs(code, tmp_path):
    for package in ("transformers", "triton"):
        if package in code:
            pytest.importorskip(package)
    (script := tmp_path / "snippet.py").write_text(code, encoding="utf-8")  # Triton reads its functions' source
    runpy.run_path(str(script))
