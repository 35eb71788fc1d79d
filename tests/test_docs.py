import importlib
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)), "utf-8")
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / name if name else page).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("part", ["", ".schedules", ".view", ".scipy", ".torch", ".jax"])
def test_the_api_page_lists_the_public_names(part):
    section = (ROOT / "docs/api.md").read_text("utf-8").split(f"## `thalweg{part}`\n")[1]
    cells = re.findall(r"^\| (`.*?) \|", section.split("## ")[0], re.MULTILINE)
    names = re.findall(r"`(\w+)`", " ".join(cells))
    module = importlib.import_module(f"thalweg{part}")
    assert set(names) - {"view"} == set(module.__all__) & vars(module).keys()
