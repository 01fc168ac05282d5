"""`balance`: placements for recorded loads, with a chart of the load on each rank before and after."""

import contextlib
import io
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from moe_backends.balancing.policy import balance, moved_slots, rank_loads
from moe_backends.base.checks import check_int
from moe_backends.base.limits import MAX_LAYERS, MAX_LISTING_MIB
from moe_backends.base.storage import (
    check_writable,
    has_trailing_slash,
    output_file,
    output_folder,
    read_any_json,
    user_path,
    write_atomically,
    write_files,
)
from moe_backends.cli.output import print_json, print_table
from moe_backends.config import ExpertCounts
from moe_backends.parallel.placement import Placement, default_placement, placement_json

_CSV_ADVICE = (
    ". A spreadsheet or its CSV is not read: write the loads as [30, 10, 20], with no header and no thousands "
    "separators, or as [[30, 10, 20], [5, 0, 55]] for several layers"
)


@dataclass(frozen=True)
class Request:
    """The options of `balance`. `previous` and `output` are files for one layer, or folders of N.json for several."""

    loads: str
    ranks: int | None
    redundant: int | None
    previous: str | None
    nodes: int
    groups: int
    output: str | None
    plot: str | None


@dataclass(frozen=True)
class _Layer:
    placement: Placement
    before: list[float]
    after: list[float]
    moved: int


def run(request: Request, as_json: bool) -> None:
    source = user_path(request.loads)
    content = read_any_json(source, MAX_LISTING_MIB, _CSV_ADVICE)
    if not isinstance(content, list) or not content:
        raise ValueError(f"{source} must hold a list of each expert's load, or one such list for each layer")
    is_many = all(isinstance(entry, list) for entry in content)
    loads = content if is_many else [content]
    check_int(f"{source}: the number of layers", len(loads), 1, MAX_LAYERS)
    previous = list(map(Placement.load, _files("--previous", request.previous, len(loads), is_many)))
    outputs = _files("--output", request.output, len(loads), is_many)
    is_folder = bool(request.output) and outputs[0] != user_path(request.output or "")
    plot = output_file(request.plot) if request.plot else None
    _check_outputs(source, outputs, is_folder, plot)

    layers = []
    for index, load in enumerate(loads):
        try:
            layers.append(_balance(request, _checked_load(load), previous[index] if previous else None))
        except ValueError as error:
            cause = re.sub(r"num_(ranks|nodes|groups)", r"--\1", str(error))
            raise ValueError(f"{source}{f', layer {index}' * is_many}: {cause}") from error

    worst = max(range(len(layers)), key=lambda index: _imbalance(layers[index].before))
    title = f"Load on each rank{f' in layer {worst}, the most imbalanced' * is_many}"
    figure = _figure(layers[worst], title, plot.suffix.removeprefix(".")) if plot else b""
    if outputs:
        with output_folder(folder := outputs[0].parent):
            contents = (placement_json(layer.placement) for layer in layers)
            write_files(folder, {path.name: data for path, data in zip(outputs, contents, strict=True)})
        if is_folder:
            _delete_stale(folder, len(layers))
    if plot:
        write_atomically(plot, figure)
    if as_json:
        print_json([{**vars(layer), "placement": layer.placement.logical_ids} for layer in layers])
    else:
        _show(layers, layers[worst], title)


def _files(option: str, given: str | None, count: int, is_many: bool) -> list[Path]:
    """Return each layer's placement file, or an empty list if the option was not given."""
    if not given:
        return []
    path, is_folder = user_path(given), is_many or has_trailing_slash(given)
    if path.exists() and path.is_dir() != is_folder:
        wanted = (
            "a folder" if is_folder else "a file, for the loads of one layer; end it with a slash to use its 0.json"
        )
        raise ValueError(f"{option} {given} must be {wanted}{', for the loads of many layers' * is_many}")
    return [path / f"{index}.json" for index in range(count)] if is_folder else [path]


def _check_outputs(source: Path, outputs: Sequence[Path], is_folder: bool, plot: Path | None) -> None:
    targets = {path.resolve() for path in outputs}
    if plot and plot.resolve() in targets:
        raise ValueError(f"--plot and --output both name {plot}; name another file")
    if source.resolve() in (*targets, plot and plot.resolve()):
        raise ValueError(f"writing to {source} would replace the loads; name another file")
    for path in outputs:
        check_writable(path.parent if is_folder and not path.parent.exists() else path)


def _delete_stale(folder: Path, count: int) -> None:
    """Delete the placements that an earlier run wrote for further layers. Other files with such names stay."""
    for path in folder.iterdir():
        if re.fullmatch(r"[1-9][0-9]*\.json", path.name) and int(path.stem) >= count:
            with contextlib.suppress(ValueError, IsADirectoryError, FileNotFoundError):
                Placement.load(path)
                path.unlink()


def _checked_load(load: list[Any]) -> list[float]:
    for expert, value in enumerate(load):
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            raise ValueError(
                f"load must be a number for each expert, finite and not negative, but expert {expert} has {value!r:.40}"
            )
    return list(map(float, load))


def _balance(request: Request, load: list[float], previous: Placement | None) -> _Layer:
    if previous is not None:
        if request.ranks is not None or request.redundant is not None:
            raise ValueError("--previous already gives the ranks and the slots; leave out --ranks and --redundant")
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
