"""The Python in the docs runs, and their links lead somewhere."""

import re
import runpy

import pytest
from pages import PAGES, ROOT, snippets_of

SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}") for page in PAGES for number, code in enumerate(snippets_of(page))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet_runs(code, tmp_path):
    for package in ("torchrec", "transformers", "triton"):
        if package in code:
            pytest.importorskip(package)
    (script := tmp_path / "snippet.py").write_text(code, encoding="utf-8")  # Triton reads its functions' source
    runpy.run_path(str(script))


def test_the_example_kernel_runs(kernel_device, tmp_path):
    (code,) = snippets_of(ROOT / "CONTRIBUTING.md")
    test_snippet_runs(code.replace('"transposed"', '"transposed_again"'), tmp_path)  # a name is defined once


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
