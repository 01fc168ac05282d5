"""Print the tables of docs/performance.md from the CSV of `benchmarks.gpu`.

python -m benchmarks.report results.csv [--summary]
"""

import argparse
import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.grid import HELD_OUT_SHAPES, OFF_GRID_SHAPES, OTHER_TOKENS, SHAPES, TOKENS

OURS, TRITON = "moe_backends", "vllm_triton"
_NAMES = {TRITON: "vLLM's Triton", "vllm_deepgemm": "DeepGEMM", "vllm_marlin": "Marlin", "vllm_humming": "Humming"}
_MAX_ERROR = 0.3  # int4 quantization gives a peer about 0.2, and a miswired layer is off by 1 or more
_BY_TOKENS, _BY_OTHER_TOKENS = ([f"{n} token{'s' * (n > 1)}" for n in each] for each in (TOKENS, OTHER_TOKENS))


class Results:
    def __init__(self, lines: Iterable[str]) -> None:
        self._rows = {(r["shape"], r["format"], int(r["tokens"]), r["layer"]): r for r in csv.DictReader(lines)}
        for key, row in self._rows.items():
            if row["error"] and not float(row["error"]) <= _MAX_ERROR:
                raise ValueError(f"{key} has a relative error of {row['error']}, so its time means nothing")

    def value(self, shape: str, label: str, tokens: int, layer: str = OURS, column: str = "graph_us") -> float:
        return float(self._rows[shape, label, tokens, layer][column])

    def has(self, column: str) -> bool:
        return any(row[column] for row in self._rows.values())

    def speedup(self, shape: str, label: str, tokens: int, peer: str, column: str = "graph_us") -> float:
        return self.value(shape, label, tokens, peer, column) / self.value(shape, label, tokens, OURS, column)

    def lead(self, shape: str, label: str, tokens: int, column: str = "graph_us") -> float:
        """Return our speed-up over the fastest peer in this cell."""
        return min(self.speedup(shape, label, tokens, peer, column) for peer in self.peers(label))

    def shapes(self, label: str, off_grid: bool = False) -> list[str]:
        names = dict.fromkeys(key[0] for key in self._rows if key[1] == label)
        return [name for name in names if (name in OFF_GRID_SHAPES) == off_grid]

    def labels(self, shape: str | None = None) -> list[str]:
        return list(dict.fromkeys(key[1] for key in self._rows if shape in (None, key[0])))

    def peers(self, label: str) -> list[str]:
        return list(dict.fromkeys(key[3] for key in self._rows if key[1] == label and key[3] != OURS))


def beside_peers(results: Results, label: str) -> Iterator[str]:
    shapes, peers, value = [s for s in results.shapes(label) if s in SHAPES], results.peers(label), results.value

    def cell(shape: str, tokens: int) -> str:
        ratios = ", ".join(f"{results.speedup(shape, label, tokens, peer):.2f}x" for peer in peers)
        return f"{value(shape, label, tokens):.0f} ({ratios})"

    def means(ratio: Callable[[str, int], float], unit: str = "") -> list[str]:
        return [f"{geometric_mean(ratio(shape, tokens) for shape in shapes):.2f}{unit}" for tokens in TOKENS]

    def against(peer: str) -> Callable[[str, int], float]:
        return lambda s, t: results.speedup(s, label, t, peer)

    def ours(column: str) -> Callable[[str, int], float]:
        return lambda s, t: value(s, label, t, OURS, column) / value(s, label, t)

    rows, overall = [[shape, *(cell(shape, tokens) for tokens in TOKENS)] for shape in shapes], []
    for peer in peers:
        rows.append([f"Mean against {_NAMES[peer]}", *means(against(peer), "x")])
        ratios = [results.speedup(shape, label, tokens, peer) for shape in shapes for tokens in TOKENS]
        overall.append(f"{geometric_mean(ratios):.2f}x over {_NAMES[peer]} ({min(ratios):.2f}x at worst)")
    if len(peers) > 1:
        best = [results.lead(shape, label, t) for shape in shapes for t in TOKENS]
        overall.append(f"{geometric_mean(best):.2f}x over the faster of them in each cell")
    rows.append(["Our time divided by the floor", *means(lambda s, t: 1 / ours("floor_us")(s, t))])
    yield _table([f"`{label}`", *_BY_TOKENS], rows)
    yield f"Our mean speed-up in these {len(shapes) * len(TOKENS)} cells is {'; '.join(overall)}."


def from_hidden_states(results: Results, held_out: bool) -> Iterator[str]:
    """Yield the bf16 table in which each layer computes its own logits."""

    def times(shape: str, tokens: int) -> tuple[float, ...]:
        return tuple(results.value(shape, "bf16", tokens, layer, "own_router_us") for layer in (OURS, TRITON))

    counts, headers = (OTHER_TOKENS, _BY_OTHER_TOKENS) if held_out else (TOKENS, _BY_TOKENS)
    shapes = [shape for shape in results.shapes("bf16", held_out) if shape in (*SHAPES, *HELD_OUT_SHAPES)]
    if not (cells := {shape: [times(shape, tokens) for tokens in counts] for shape in shapes}):
        return
    rows = [[shape, *(f"{ours:.0f} ({peer / ours:.2f}x)" for ours, peer in row)] for shape, row in cells.items()]
    ratios = [peer / ours for row in cells.values() for ours, peer in row]
    yield _table(["`bf16` from hidden states", *headers], rows)
    mean, worst = geometric_mean(ratios), min(ratios)
    yield f"Our mean speed-up in these {len(ratios)} cells is {mean:.2f}x ({worst:.2f}x at worst)."


def off_the_grid(results: Results) -> Iterator[str]:
    rows = []
    for label in results.labels():
        for shape in results.shapes(label, off_grid=True):
            cells = [(results.value(shape, label, t), results.lead(shape, label, t)) for t in OTHER_TOKENS]
            mean = geometric_mean(lead for _, lead in cells)
            rows.append([f"`{label}`", shape, *(f"{us:.0f} ({lead:.2f}x)" for us, lead in cells), f"{mean:.2f}x"])
    if rows:
        yield _table(["Format", "Shape", *_BY_OTHER_TOKENS, "Mean"], rows)


def memory(results: Results) -> Iterator[str]:
    shapes, value, layers = results.shapes("bf16"), results.value, (OURS, TRITON)
    sizes = [(tokens, layer) for tokens in (TOKENS[-1], 10 * TOKENS[-1]) for layer in layers]
    scratch = [[s, *(f"{value(s, 'bf16', *size, 'scratch_mib'):.0f}" for size in sizes)] for s in shapes]
    yield _table(["Shape", *(f"{'Ours' if layer == OURS else 'vLLM'}, {t} tokens" for t, layer in sizes)], scratch)


def among_ours(results: Results) -> Iterator[str]:
    """Yield a table that compares each format that has no peer with the closest other format of ours."""
    rows = []
    for label in results.labels():
        for shape in (each for each in results.shapes(label) if each not in SHAPES or not results.peers(label)):
            base = "bf16" if shape in SHAPES else "w4a16-g32"
            if base != label and base in results.labels(shape):
                times = [(results.value(shape, label, t), results.value(shape, base, t)) for t in TOKENS]
                rows.append([f"`{label}`", shape, f"`{base}`", *(f"{a:.0f} ({b / a:.2f}x)" for a, b in times)])
    if rows:
        yield _table(["Format", "Shape", "Compared with", *_BY_TOKENS], rows)


def summary(text: str) -> str:
    """Return one table that has the means of each format's cells against the fastest peer."""
    results, rows = Results(text.splitlines()[1:]), []
    kinds = [("bf16", "own_router_us", " from hidden states")] * results.has("own_router_us")
    kinds += [(label, "graph_us", "") for label in results.labels() if results.peers(label)]
    for label, column, start in kinds:
        for shapes, counts, suffix in ((SHAPES, TOKENS, ""), (HELD_OUT_SHAPES, OTHER_TOKENS, ", held out")):
            timed = results.shapes(label, off_grid=bool(suffix))
            if cells := [(shape, label, tokens) for shape in shapes if shape in timed for tokens in counts]:
                leads = [results.lead(*cell, column) for cell in cells]
                distances = [results.value(*c, column=column) / results.value(*c, column="floor_us") for c in cells]
                figures = f"{geometric_mean(leads):.2f}x", f"{min(leads):.2f}x", f"{geometric_mean(distances):.2f}"
                rows.append([f"`{label}`{start}{suffix}", str(len(cells)), *figures])
    return _table(["Format", "Cells", "Over the fastest baseline", "At worst", "Our time divided by the floor"], rows)


def report(text: str) -> str:
    header, *lines = text.splitlines()
    results, parts = Results(lines), [header.removeprefix("# ")]
    for label in results.labels():
        parts += beside_peers(results, label) if results.peers(label) and results.shapes(label) else ()
    if results.has("own_router_us"):
        parts += [*from_hidden_states(results, held_out=False), *from_hidden_states(results, held_out=True)]
    parts += off_the_grid(results)
    if results.shapes("bf16"):
        parts += memory(results)
    return "\n\n".join([*parts, *among_ours(results)])


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignment = ["---", *["---:"] * (len(headers) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, alignment, *rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--summary", action="store_true", help="print only each format's means")
    arguments = parser.parse_args()
    print((summary if arguments.summary else report)(arguments.results.read_text()))
