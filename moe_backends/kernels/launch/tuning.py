"""Tuning tables: the tiles that were fastest at some batch sizes, for one GPU model and one shape of experts.

A table can only select among the `candidates`, so no file can make a kernel compute a wrong result.
"""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_backends.base.storage import CACHE_VARIABLE, cache_folder, read_any_json, write_atomically
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import DecodeConfig, GroupedConfig, PipelineConfig, Problem
from moe_backends.specs import ExpertsSpec

VERSION = 1
_MAX_BATCH_RATIO = 1.5  # an entry serves batches up to this many times larger or smaller
MAX_GEMV_TOKENS = 8

Entries = Mapping[int, Any]  # by the number of local routes: a `record`, or None where the default tiles were as fast

# The names that tables of version 1 use for classes and fields. A name that is not listed is stored as it is.
_STORED_NAMES = {
    "GroupedConfig": "GroupedTiles",
    "DecodeConfig": "FewTokenTiles",
    "GemmConfig": "MatrixTile",
    "GemvConfig": "VectorTile",
    "HopperGemmConfig": "HopperTile",
    "block_m": "rows",
    "block_n": "columns",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "halve_m": "halve",
    "use_tma": "described",
    "use_tma_a": "described_source",
    "swap_ab": "swapped",
    "paired_n": "paired",
    "warp_size": "lanes",
    "block_routes": "routes",
    "evict_first": "streams",
    "prefetch_bytes": "prefetched",
    "m_granularity": "grain",
    "loader_warps": "loaders",
    "blocks_per_sm": "resident",
}


class NewerTableError(ValueError):
    """A table was written by a later release."""


def candidates(problem: Problem, platform: Platform) -> list[PipelineConfig]:
    """Return the tiles that the platform offers these experts at any batch size, in every valid gate_up/down pair."""
    routes_per_token = problem.spec.top_k * problem.spec.local_route_fraction
    counts = {1} | {math.ceil(2 ** (half / 2) / routes_per_token) for half in range(40)}
    problems = [dataclasses.replace(problem, tokens=tokens) for tokens in sorted(counts)]
    found = dict.fromkeys(tiles for p in problems for tiles in (platform.tiles(p), *platform.alternatives(p)))
    grouped = [tiles for tiles in found if isinstance(tiles, GroupedConfig)]
    pairs = [GroupedConfig(a.gate_up, b.down) for a in grouped for b in grouped if a.gate_up.block_m == b.down.block_m]
    return [*(tiles for tiles in found if isinstance(tiles, DecodeConfig)), *dict.fromkeys(pairs)]


def is_plausible(tiles: PipelineConfig, problem: Problem) -> bool:
    """Return whether these tiles could be the fastest at this batch size."""
    if isinstance(tiles, DecodeConfig):
        return problem.tokens <= MAX_GEMV_TOKENS
    return min(problem.rows_per_expert / 2, 64) <= tiles.gate_up.block_m <= max(8 * problem.rows_per_expert, 64)


def record(tiles: PipelineConfig) -> dict[str, Any]:
    """Return the tiles as a table stores them. A table is read by comparing its entries with the candidates' records.

    Fields at their defaults are omitted, so that old tables still match after a config gains a field.
    """

    def stored(name: str) -> str:
        return _STORED_NAMES.get(name, name)

    def fields(value: Any) -> Any:
        if not dataclasses.is_dataclass(value):
            return value
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        changed = {stored(field.name): fields(given) for field, given in pairs if given != field.default}
        return {"kind": stored(type(value).__name__)} | changed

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


def _table_to_read(spec: ExpertsSpec, platform: Platform) -> Path:
    """Return the path of the spec's own table, or else that of the table for the default scale dtype.

    `tune` reads only a model's config.json, which does not give the dtype of a checkpoint's scales.
    """
    path = table_path(spec, platform)
    if spec.quantization is None or os.path.exists(path):
        return path
    default = dataclasses.replace(spec.quantization, scale_dtype=None)
    return table_path(dataclasses.replace(spec, quantization=default), platform)


def read_table(path: Path) -> Entries:
    """Return a table's entries, which are empty if the file does not exist.

    Raise `OSError` if it cannot be read, and `ValueError` if it is damaged or from a later release.
    """
    try:
        table = read_any_json(path)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    match table:
        case {"version": int(version)} if version > VERSION:
            raise NewerTableError(f"it has version {version}, and this release reads up to {VERSION}")
        case {"version": 1, "tiles_by_routes": dict(entries)} if all(map(_is_entry, entries.items())):
            return {int(routes): tiles for routes, tiles in entries.items()}
    raise ValueError("it is damaged: it needs a version, and tiles_by_routes must map route counts to tiles")


def write_table(path: Path, entries: Entries) -> None:
    table = {"version": VERSION, "tiles_by_routes": dict(sorted(entries.items()))}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(table, indent=1).encode() + b"\n")
    except OSError as error:
        raise OSError(
            f"cannot write {path} ({error.strerror or error}); set {CACHE_VARIABLE} to a writable folder"
        ) from error


class TileSelector:
    """Chooses tiles for one spec's calls: from its tuning table, read once, or else by the platform's heuristics."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._tuned: dict[int, PipelineConfig | None] | None = None

    def __call__(self, problem: Problem) -> PipelineConfig:
        return self._from_table(problem) or self._platform.tiles(problem)

    def _from_table(self, problem: Problem) -> PipelineConfig | None:
        if not problem.aligned or problem.spec.adapter_rank:
            return None
        if self._tuned is None:
            self._tuned = self._read(problem)
        distances = {routes: abs(math.log(routes / max(1, problem.num_local_routes))) for routes in self._tuned}
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is None or distances[nearest] > math.log(_MAX_BATCH_RATIO):
            return None
        tiles = self._tuned[nearest]
        return None if isinstance(tiles, DecodeConfig) and not is_plausible(tiles, problem) else tiles

    def _read(self, problem: Problem) -> dict[int, PipelineConfig | None]:
        path = _table_to_read(problem.spec, self._platform)
        try:
            entries = read_table(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"ignoring the tuning table {path}: {error}", stacklevel=1)
            return {}
        offered = [(record(tiles), tiles) for tiles in candidates(problem, self._platform)] if entries else []
        tuned = {routes: next((t for name, t in offered if name == entry), None) for routes, entry in entries.items()}
        if any(tuned[routes] is None and entry is not None for routes, entry in entries.items()):
            warnings.warn(f"ignoring tiles in {path} that are not offered here; run `moe-backends tune`", stacklevel=1)
        return tuned


def _is_entry(entry: tuple[str, object]) -> bool:
    routes, tiles = entry
    return re.fullmatch(r"[1-9][0-9]{0,11}", routes) is not None and isinstance(tiles, dict | None)
