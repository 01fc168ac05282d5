"""Tuning tables: for one card and one shape of experts, the tiles that were quickest at some batch sizes.

A table only picks from the `menu`, so no file can make a kernel wrong.
"""

import dataclasses
import json
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_backends.base.storage import CACHE_VARIABLE, cache_folder, write_atomically
from moe_backends.kernels.launch.platform import FewTokenTiles, GroupedTiles, Platform, Problem, Tiles
from moe_backends.specs import ExpertsSpec

VERSION = 1
_REACH = 1.5  # an entry serves batches up to this many times larger or smaller
_MOST_VECTOR_TOKENS = 8

Entries = Mapping[int, Any]  # by live routes: tiles as `record` gives them, or None where the rules were as quick


class NewerTableError(ValueError):
    pass


def menu(problem: Problem, platform: Platform) -> list[Tiles]:
    """What the platform gives these experts at any batch size, and every other pairing of those tiles."""
    routes_per_token = problem.spec.top_k * problem.spec.local_route_fraction
    counts = {1} | {math.ceil(2 ** (half / 2) / routes_per_token) for half in range(40)}
    problems = [dataclasses.replace(problem, tokens=tokens) for tokens in sorted(counts)]
    found = dict.fromkeys(tiles for p in problems for tiles in (platform.tiles(p), *platform.alternatives(p)))
    grouped = [tiles for tiles in found if isinstance(tiles, GroupedTiles)]
    pairs = [GroupedTiles(a.gate_up, b.down) for a in grouped for b in grouped if a.gate_up.rows == b.down.rows]
    return [*(tiles for tiles in found if isinstance(tiles, FewTokenTiles)), *dict.fromkeys(pairs)]


def suits(tiles: Tiles, problem: Problem) -> bool:
    """Whether they could be the quickest."""
    if isinstance(tiles, FewTokenTiles):
        return problem.tokens <= _MOST_VECTOR_TOKENS
    return min(problem.rows_per_expert / 2, 64) <= tiles.gate_up.rows <= max(8 * problem.rows_per_expert, 64)


def record(tiles: Tiles) -> dict[str, Any]:
    """Fields at their defaults are left out, so that a tile can gain one and old tables still name it."""

    def fields(value: Any) -> Any:
        if not dataclasses.is_dataclass(value):
            return value
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {"kind": type(value).__name__} | {f.name: fields(given) for f, given in pairs if given != f.default}

    return fields(tiles)


def table_path(spec: ExpertsSpec, platform: Platform) -> Path:
    quantization = spec.quantization
    words = [f"{spec.num_local_experts}x{spec.hidden_size}x{spec.intermediate_size}-top{spec.top_k}", str(spec.dtype)]
    words += ["ungated"] * (spec.activation.parts == 1) + ["interleaved"] * spec.interleaved
    if quantization:
        flags = [flag for flag in ("zero_points", "static_activations", "group_index") if getattr(quantization, flag)]
        words += [quantization.name, f"by-{quantization.group_size}", *flags]
        words += [str(quantization.scale_dtype)] * ("scale_dtype" in quantization.format.options)
    name = "-".join(words).replace("torch.", "")
    return cache_folder() / "tuning" / re.sub(r"\W+", "-", platform.name) / f"{name}.json"


def read_table(path: Path) -> Entries:
    """Empty if there is none. Raises `OSError` if it cannot be read, and `ValueError` if it cannot be used."""
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    match table:
        case {"version": int(version)} if version > VERSION:
            raise NewerTableError(f"it has version {version}, and this release reads up to {VERSION}")
        case {"version": 1, "tiles_by_routes": dict(entries)} if all(map(_is_entry, entries.items())):
            return {int(routes): tiles for routes, tiles in entries.items()}
    raise ValueError("it is damaged: it needs a version, and tiles by numbers of routes")


def write_table(path: Path, entries: Entries) -> None:
    table = {"version": VERSION, "tiles_by_routes": dict(sorted(entries.items()))}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(table, indent=1).encode() + b"\n")
    except OSError as error:
        raise OSError(
            f"cannot write {path} ({error.strerror or error}); {CACHE_VARIABLE} names another folder"
        ) from error


class Chooser:
    """The tiles for one spec's calls: from its table, which is read once, or else by the platform's rules."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._tuned: dict[int, Tiles | None] | None = None

    def __call__(self, problem: Problem) -> Tiles:
        return self._from_table(problem) or self._platform.tiles(problem)

    def _from_table(self, problem: Problem) -> Tiles | None:
        if not problem.packed or problem.spec.adapter_rank:
            return None
        if self._tuned is None:
            self._tuned = self._read(problem)
        distances = {routes: abs(math.log(routes / max(1, problem.live_routes))) for routes in self._tuned}
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is None or distances[nearest] > math.log(_REACH):
            return None
        tiles = self._tuned[nearest]
        return None if isinstance(tiles, FewTokenTiles) and not suits(tiles, problem) else tiles

    def _read(self, problem: Problem) -> dict[int, Tiles | None]:
        path = table_path(problem.spec, self._platform)
        try:
            entries = read_table(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"ignoring the tuning table {path}: {error}", stacklevel=1)
            return {}
        offered = [(record(tiles), tiles) for tiles in menu(problem, self._platform)] if entries else []
        tuned = {routes: next((t for name, t in offered if name == entry), None) for routes, entry in entries.items()}
        if any(tuned[routes] is None and entry is not None for routes, entry in entries.items()):
            warnings.warn(f"ignoring tiles in {path} that are not offered here; run `moe-backends tune`", stacklevel=1)
        return tuned


def _is_entry(entry: tuple[str, object]) -> bool:
    routes, tiles = entry
    return re.fullmatch(r"[1-9][0-9]{0,11}", routes) is not None and isinstance(tiles, dict | None)
