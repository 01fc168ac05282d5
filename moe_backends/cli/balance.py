"""`balance`: placements for recorded loads, with a chart of the load on each rank before and after."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from moe_backends.balancing.policy import balance, moved_slots, rank_loads
from moe_backends.base.storage import read_any_json, write_atomically
from moe_backends.cli.output import print_json, print_table
from moe_backends.config import ExpertCounts
from moe_backends.parallel.placement import Placement, default_placement


@dataclass(frozen=True)
class Request:
    """The options of `balance`. `previous` and `output` are files for one layer, or folders of N.json for several."""

    loads: Path
    ranks: int | None
    redundant: int | None
    previous: Path | None
    nodes: int
    groups: int
    output: Path | None
    plot: Path | None


@dataclass(frozen=True)
class _Layer:
    placement: Placement
    before: list[float]
    after: list[float]
    moved: int


def run(request: Request, as_json: bool) -> None:
    content = read_any_json(request.loads, 256)
    if not isinstance(content, list) or not content:
        raise ValueError(f"{request.loads} must hold a list of each expert's load, or one such list for each layer")
    is_many = all(isinstance(entry, list) for entry in content)

    def file(path: Path, index: int) -> Path:
        return path / f"{index}.json" if is_many else path

    for option, path in (("--previous", request.previous), ("--output", request.output)):
        if path and path.exists() and path.is_dir() != is_many:
            wanted = "a folder, for the loads of many layers" if is_many else "a file, for the loads of one layer"
            raise ValueError(f"{option} {path} must be {wanted}")
    layers = []
    for index, load in enumerate(content if is_many else [content]):
        try:
            layers.append(_balance(request, load, request.previous and file(request.previous, index)))
        except ValueError as error:
            cause = re.sub(r"num_(ranks|nodes|groups)", r"--\1", str(error))
            raise ValueError(f"{request.loads}{f', layer {index}' * is_many}: {cause}") from error
    if any(path and path.resolve() == request.loads.resolve() for path in (request.output, request.plot)):
        raise ValueError(f"writing to {request.loads} would replace the loads; name another file")

    worst = max(range(len(layers)), key=lambda index: _imbalance(layers[index].before))
    title = f"Load on each rank{f' in layer {worst}, the most imbalanced' * is_many}"
    if request.plot:
        write_atomically(request.plot, _figure(layers[worst], title, request.plot.suffix.removeprefix(".")))
    if request.output:
        if is_many:
            request.output.mkdir(exist_ok=True)
        for index, layer in enumerate(layers):
            layer.placement.save(file(request.output, index))
    if as_json:
        print_json([{**vars(layer), "placement": layer.placement.logical_ids} for layer in layers])
    else:
        _show(layers, layers[worst], title)


def _balance(request: Request, load: list[Any], previous_file: Path | None) -> _Layer:
    if previous_file is not None:
        if request.ranks is not None or request.redundant is not None:
            raise ValueError("--previous already gives the ranks and the slots; leave out --ranks and --redundant")
        previous = Placement.load(previous_file)
    elif request.ranks is None:
        raise ValueError("pass --ranks to start from the default placement, or --previous for a saved one")
    else:
        previous = default_placement(ExpertCounts(len(load), request.redundant or 0), request.ranks)
    placement = balance(load, previous, num_nodes=request.nodes, num_groups=request.groups)
    before, after = (rank_loads(load, each).tolist() for each in (previous, placement))
    return _Layer(placement, before, after, moved_slots(previous, placement))


def _imbalance(loads: Sequence[float]) -> float:
    """Return the fraction by which the busiest rank exceeds the mean load."""
    return max(loads) * len(loads) / sum(loads) - 1 if any(loads) else 0


def _show(layers: Sequence[_Layer], shown: _Layer, title: str) -> None:
    chart = Table("Rank", "Before", "", "After", "", title=title, title_justify="left", title_style="bold", box=None)
    max_load = max(*shown.before, *shown.after) or 1
    for rank, loads in enumerate(zip(shown.before, shown.after, strict=True)):
        chart.add_row(
            str(rank), *(cell for load in loads for cell in (Bar(max_load, 0, load, width=24), f"{load:.6g}"))
        )
    Console().print(chart, "")
    rows = [
        [str(index), f"{_imbalance(layer.before):.1%}", f"{_imbalance(layer.after):.1%}", str(layer.moved)]
        for index, layer in enumerate(layers)
    ]
    print_table("Load of the busiest rank above the mean", ["Layer", "Before", "After", "Slots moved"], rows, 0)


def _figure(layer: _Layer, title: str, kind: str) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError("--plot needs matplotlib, which the `plot` extra installs") from error

    figure, ranks, data = Figure((8, 3.5), layout="constrained"), np.arange(len(layer.before)), io.BytesIO()
    axes = figure.subplots()
    axes.bar(ranks - 0.2, layer.before, 0.4, label="before", color="silver")
    axes.bar(ranks + 0.2, layer.after, 0.4, label="after")
    axes.set(title=title, xlabel="Rank", ylabel="Load")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside right upper")
    figure.savefig(data, format=kind or "png")
    return data.getvalue()
