"""Print the tables of docs/performance.md from the CSV of `benchmarks.gpu`.

python -m benchmarks.report results.csv
"""

import argparse
import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.grid import TOKENS

OURS, PEER = "moe_backends", "vllm_triton"


def report(text: str) -> str:
    card, *lines = text.splitlines()
    rows = {(row["shape"], int(row["tokens"]), row["layer"]): row for row in csv.DictReader(lines)}
    shapes = list(dict.fromkeys(shape for shape, _, _ in rows))

    def value(shape: str, tokens: int, layer: str, column: str = "graph_us") -> float:
        return float(rows[shape, tokens, layer][column])

    def speedup(shape: str, tokens: int, column: str = "graph_us") -> float:
        return value(shape, tokens, PEER, column) / value(shape, tokens, OURS, column)

    def over_floor(tokens: int) -> float:
        return geometric_mean(value(s, tokens, OURS) / value(s, tokens, OURS, "floor_us") for s in shapes)

    graph = [[s, *(f"{value(s, t, OURS):.0f} ({speedup(s, t):.2f}x)" for t in TOKENS)] for s in shapes]
    graph.append(["Geometric mean", *(f"{geometric_mean(speedup(s, t) for s in shapes):.2f}x" for t in TOKENS)])
    graph.append(["Our time over the floor", *(f"{over_floor(t):.2f}" for t in TOKENS)])
    own = (geometric_mean(value(s, t, OURS, "own_router_us") / value(s, t, OURS) for s in shapes) for t in TOKENS)
    graph.append(["With our own router, over that without", *(f"{ratio:.2f}" for ratio in own)])
    ratios = [speedup(shape, tokens) for shape in shapes for tokens in TOKENS]
    eager = [
        [s, *(f"{value(s, 1, layer, 'eager_us'):.0f}" for layer in (OURS, PEER)), f"{speedup(s, 1, 'eager_us'):.1f}x"]
        for s in shapes
    ]
    sizes = [(tokens, layer) for tokens in (TOKENS[-1], 10 * TOKENS[-1]) for layer in (OURS, PEER)]
    scratch = [[s, *(f"{value(s, *size, 'scratch_mib'):.0f}" for size in sizes)] for s in shapes]
    return "\n\n".join(
        [
            card.removeprefix("# "),
            _table(["Shape", *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in TOKENS)], graph),
            f"Over all {len(ratios)} cells: {geometric_mean(ratios):.2f}x. The lowest: {min(ratios):.2f}x.",
            _table(["Shape", "Ours", "vLLM", "Speed-up"], eager),
            _table(["Shape", *(f"{'Ours' if layer == OURS else 'vLLM'}, {t} tokens" for t, layer in sizes)], scratch),
        ]
    )


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignment = ["---", *["---:"] * (len(headers) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, alignment, *rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    print(report(parser.parse_args().results.read_text()))
