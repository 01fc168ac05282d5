"""Draw the README's chart from the CSV of `benchmarks.gpu`.

python -m benchmarks.chart results.csv docs/speed.svg
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from benchmarks.grid import TOKENS, WITH_PEERS
from benchmarks.report import Results

_TICKS = (0.8, 1, 1.5, 2, 3, 4, 5)
_PANELS = [("bf16+router", "bf16", "own_router_us"), *((label, label, "graph_us") for label in WITH_PEERS)]


def draw(text: str) -> Figure:
    """Draw a panel for each format, with a dot for each shape and a line through their geometric means."""
    header, *lines = text.splitlines()
    results, figure = Results(lines), Figure((12, 3.2), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest of vLLM's kernels in each cell, {header[2:].split(':')[0]}")
    for axes, (title, label, column) in zip(figure.subplots(1, len(_PANELS), sharey=True), _PANELS, strict=True):
        speedups = [
            [results.lead(shape, label, tokens, column) for shape in results.shapes(label)] for tokens in TOKENS
        ]
        means, positions = list(map(geometric_mean, speedups)), range(len(TOKENS))
        axes.axhline(1, color="0.3", linewidth=0.8)
        axes.plot(positions, speedups, "o", color="0.7", markersize=3.5)[0].set_label("one model's shape")
        axes.plot(positions, means, "o-", color="tab:blue", label="geometric mean")
        axes.set(title=f"{title}: {geometric_mean(means):.2f}x", xlabel="tokens", yscale="log")
        axes.set_xticks(positions, map(str, TOKENS))
        axes.set_yticks(_TICKS, [f"{tick}x" for tick in _TICKS])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moe_backends"}):
        draw(arguments.results.read_text()).savefig(arguments.chart, metadata={"Date": None})
