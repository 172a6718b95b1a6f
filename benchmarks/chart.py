"""Draws the first table of docs/performance.md as docs/speed.png."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    lines = dropwhile(lambda line: not line.startswith("|--"), (DOCS / "performance.md").read_text().splitlines())
    _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:]] for line in takewhile(bool, lines))
    figure, axes = pyplot.subplots(figsize=(8, 5.5), layout="constrained")
    bars = axes.barh([f"{row[0]}, {row[1]}" for row in rows], [float(row[4]) for row in rows], color="#3b78b5")
    axes.bar_label(bars, [f"{row[4]}×   {row[3]} tokens/s" for row in rows], padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.5, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times llama.cpp's speed, on an H100")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
