"""A page as one file: its text, style, scripts and chart library."""

import json
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from thalweg.charts.figures import drawing
from thalweg.storage.file import FilePath

_MARK = b'<meta name="generator" content="Thalweg">'


def write_page(path: FilePath, name: str, title: str, prelude: str, scripts: Sequence[str]) -> None:
    """`name` is the page's folder, and `prelude` runs before the `scripts` there. Only another such
    page is replaced."""
    target = Path(path)
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as file:
            if _MARK not in file.read(500):
                raise FileExistsError(f"{path} is not a page of Thalweg's, so it was not replaced")
    own = (_part(f"{name}/{script}.js") for script in scripts)
    page = Template(_part("frame.html")).substitute(
        title=title,
        style=_part("common.css") + _part(f"{name}/page.css"),
        body=_part(f"{name}/page.html"),
        plotly=drawing("plotly.offline").get_plotlyjs(),
        script="\n".join((prelude, _part("common.js"), *own)),
    )
    target.write_text(page, "utf-8")


def literal(value: Any) -> str:
    """JSON that cannot end the script that it stands in."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _part(name: str) -> str:
    return (Path(__file__).parent / "pages" / name).read_text("utf-8")
