"""Draws the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)(?: to ([\d.]+))? \|$", re.MULTILINE)


def main():
    rows = _ROW.findall((DOCS / "benchmarks.md").read_text("utf-8").split("\n## ")[1])
    figure = Figure((9, 0.9 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, least, most) in enumerate(rows):
        ends = float(least), float(most or least)
        colour = "#0b6e8a" if ends[0] >= 1 else "#d95f1e"
        axes.plot(ends, (place, place), "o-", color=colour, linewidth=3)
    axes.set_yticks(range(len(rows)), [f"{job}\nbeside {peer}" for job, peer, *_ in rows], size=9)
    axes.set(xscale="log", xlabel="the peer's time over Thalweg's", ylim=(len(rows) - 0.5, -0.5))
    ticks = 0.25, 0.5, 1, 2, 4, 8, 16, 32
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="grey")
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
