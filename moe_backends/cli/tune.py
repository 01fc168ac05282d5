"""The `tune` command, which finds the fastest tiles for a user's shapes on this GPU."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_backends import reference
from moe_backends.backend import BackendError
from moe_backends.cli.output import complain, duration, print_json, print_table, progress
from moe_backends.cli.setup import Setup, parse_counts
from moe_backends.cli.shapes import find_shape
from moe_backends.cli.timing import eager_us, graph_us
from moe_backends.config import MoEConfig
from moe_backends.kernels.backend import TritonBackend
from moe_backends.layer import MoELayer
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.rank_layout import Position, RankLayout
from moe_backends.runtime.discovery import select
from moe_backends.specs import ExpertsSpec
from moe_backends.testing.weights import random_tensors


@dataclass(frozen=True)
class Request:
    shapes: Sequence[str]
    tokens: str | None
    tensor_ranks: int = 1
    expert_ranks: int = 1
    dispatch: str = "replicated"
    round_per_shard: bool = False


@dataclass(frozen=True)
class Result:
    shape: str
    tokens: int
    default_us: float
    tuned_us: float
    table: str


def run(request: Request, setup: Setup, as_json: bool) -> None:
    counts = parse_counts(request.tokens) if request.tokens is not None else [2**power for power in range(14)]
    parts = [part for shape in request.shapes for part in _named_specs(shape, request, setup)]
    results = [result for name, spec in parts for result in _tune(name, spec, counts, setup)]
    if as_json:
        print_json([dataclasses.asdict(result) for result in results])
        return
    rows = [
        [r.shape, str(r.tokens), duration(r.default_us), duration(r.tuned_us), f"{r.default_us / r.tuned_us:.2f}x"]
        for r in results
    ]
    print_table(f"The experts on {setup.device}", ["shape", "tokens", "default", "tuned", "gain"], rows, numbers_from=1)
    for table in dict.fromkeys(result.table for result in results):
        print(f"Saved {table}")


def specs_of_ranks(config: MoEConfig, request: Request) -> list[ExpertsSpec]:
    """Return the distinct specs of the routed and shared experts that the ranks hold."""
    options, specs = Parallel(dispatch=request.dispatch, round_per_shard=request.round_per_shard), []
    for ep_rank, tp_rank in itertools.product(range(request.expert_ranks), range(request.tensor_ranks)):
        experts, tensor = Position(ep_rank, request.expert_ranks), Position(tp_rank, request.tensor_ranks)
        replicated = [experts] if request.dispatch == "replicated" else []
        specs += RankLayout.at(config, options, experts, tensor, replicated).specs(config)
    return list(dict.fromkeys(specs))


def _named_specs(shape: str, request: Request, setup: Setup) -> Iterator[tuple[str, ExpertsSpec]]:
    specs = specs_of_ranks(find_shape(shape, setup.dtype, setup.quantization), request)
    for spec in specs:
        yield shape if len(specs) == 1 else f"{shape}, {spec.num_local_experts} of width {spec.intermediate_size}", spec


def _tune(name: str, spec: ExpertsSpec, counts: Sequence[int], setup: Setup) -> Iterator[Result]:
    """Tune one spec at each token count, saving the table after each so that an interrupted run keeps its results."""
    device = setup.device
    backend = select([spec], device, setup.backend)
    if not isinstance(backend, TritonBackend):
        raise BackendError(f"backend {backend.name} on {device} has no tiles to tune; only cuda and rocm do")
    from moe_backends.cli import search  # these need Triton
    from moe_backends.kernels.launch import tuning

    platform = backend.platform(device)
    path = tuning.table_path(spec, platform)
    entries = _entries_to_keep(path)
    tuning.write_table(path, entries)
    config = MoEConfig(
        spec.hidden_size, spec.intermediate_size, spec.num_local_experts, 1,
        activation=spec.activation, expert_bias=spec.bias, dtype=spec.dtype, quantization=spec.quantization,
    )  # fmt: skip
    with progress(f"{name}: drawing random weights"):
        layer = MoELayer(config, device, backend)
        layer.load_weights(**random_tensors(config, device))

    def timer(calls: Sequence[Callable[[], object]]) -> float:
        return graph_us(calls, device) or eager_us(calls, device)

    find = search.Search(spec, layer.experts.weights, platform, timer, reference.tolerance(config))
    for tokens in counts:
        with progress(f"{name}: trying tiles at {tokens} token{'s' * (tokens > 1)}"), torch.inference_mode():
            found = find(tokens)
        entries[found.routes] = found.tiles and tuning.record(found.tiles)
        tuning.write_table(path, entries)
        yield Result(name, tokens, found.default_us, found.tuned_us, str(path))


def _entries_to_keep(path: Path) -> dict[int, Any]:
    """Return an existing table's entries. Move a damaged table aside, and refuse to overwrite a later release's."""
    from moe_backends.kernels.launch.tuning import NewerTableError, read_table

    try:
        return dict(read_table(path))
    except NewerTableError as error:
        raise ValueError(f"will not overwrite {path}: {error}") from error
    except ValueError as error:
        aside = next(name for n in itertools.count(1) if not (name := path.with_suffix(f".damaged-{n}")).exists())
        complain("warning", f"moved {path} to {path.replace(aside)}: {error}")
        return {}
