"""The commands and their options."""

import importlib.metadata
import sys
import warnings
from pathlib import Path
from typing import Annotated

import torch
import typer

from moe_backends.backend import BackendError
from moe_backends.cli import balance as balance_command
from moe_backends.cli import check as check_command
from moe_backends.cli import doctor as doctor_command
from moe_backends.cli import generate as generate_command
from moe_backends.cli import lora as lora_command
from moe_backends.cli import measure
from moe_backends.cli import tune as tune_command
from moe_backends.cli.output import complain
from moe_backends.cli.setup import DTYPES, Setup
from moe_backends.cli.shapes import SHAPES
from moe_backends.quantization.formats import FORMATS
from moe_backends.testing.subject import Subject

app = typer.Typer(
    help="One Mixture-of-Experts layer for PyTorch, with the same answer on every device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(lora_command.app, name="lora")

_SHAPE_HELP = f"One of {', '.join(SHAPES)}; or a model folder or hub id, of which only config.json is read."
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Device = Annotated[
    str | None, typer.Option(help="A device such as cpu or cuda:1.", show_default="the best one present")
]
Backend = Annotated[str | None, typer.Option(help="A backend's name.", show_default="automatic")]
Quantization = Annotated[
    str | None, typer.Option(help=f"One of {', '.join(FORMATS)}, none.", show_default="the model's")
]
Dtype = Annotated[str | None, typer.Option(help=f"One of {', '.join(DTYPES)}.", show_default="the model's")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(importlib.metadata.version("moe-backends"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show the devices, the backends, and why each is or is not chosen."""
    if not doctor_command.report(as_json):
        raise typer.Exit(1)


@app.command()
def check(
    backend: Backend = None,
    device: Device = None,
    junit: Annotated[Path | None, typer.Option(help="Write the results to this file as JUnit XML.")] = None,
    matrix: Annotated[Path | None, typer.Option(help="Write the support matrix to this Markdown file.")] = None,
    as_json: Json = False,
) -> None:
    """Test a backend against the reference on everything that it declares."""
    if not check_command.run(Subject.find(backend, device), junit, matrix, as_json):
        raise typer.Exit(1)


@app.command()
def run(
    shape: Annotated[str, typer.Argument(help=_SHAPE_HELP)] = "granite-1b",
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the batch.")] = 64,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Run one layer with random weights; show its error against the reference and its time."""
    if not measure.run(shape, tokens, Setup.parse(dtype, device, backend, quantization), as_json):
        raise typer.Exit(1)


@app.command()
def bench(
    shapes: Annotated[list[str] | None, typer.Argument(help=_SHAPE_HELP, show_default="granite-1b")] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Comma-separated token counts.", show_default="1,16,128,1024; on a GPU 8192 too")
    ] = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Time layers over a range of token counts, from router logits to the summed output."""
    if not measure.bench(shapes or ["granite-1b"], tokens, Setup.parse(dtype, device, backend, quantization), as_json):
        raise typer.Exit(1)


@app.command()
def tune(
    shapes: Annotated[list[str], typer.Argument(help=_SHAPE_HELP)],
    tokens: Annotated[
        str | None, typer.Option(help="Comma-separated token counts.", show_default="the powers of two up to 8192")
    ] = None,
    tensor_ranks: Annotated[int, typer.Option(min=1, help="The tensor-parallel size.")] = 1,
    expert_ranks: Annotated[int, typer.Option(min=1, help="The expert-parallel size.")] = 1,
    dispatch: Annotated[str, typer.Option(help="As in mb.Parallel.")] = "replicated",
    round_per_shard: Annotated[bool, typer.Option(help="As in mb.Parallel.")] = False,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Find the fastest tile configs for these shapes on this GPU, and save them for layers to use."""
    request = tune_command.Request(shapes, tokens, tensor_ranks, expert_ranks, dispatch, round_per_shard)
    tune_command.run(request, Setup.parse(dtype, device, backend, quantization), as_json)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A model folder or hub id.")],
    prompt: Annotated[str, typer.Argument(help="A question, or text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 128,
    chat: Annotated[bool, typer.Option(help="Wrap the prompt in the model's chat template, if it has one.")] = True,
    adapter: Annotated[str | None, typer.Option(help="The folder or hub id of an expert LoRA adapter.")] = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Generate text greedily with a transformers model whose experts run on a backend."""
    request = generate_command.Request(model, prompt, max_new_tokens, chat, adapter)
    generate_command.generate(request, Setup.parse(dtype, device, backend, quantization), as_json)


@app.command()
def balance(
    loads: Annotated[Path, typer.Argument(help="JSON: a list of each expert's load, or one such list for each layer.")],
    ranks: Annotated[int | None, typer.Option(min=1, help="Start from the default placement on N ranks.")] = None,
    redundant: Annotated[
        int | None, typer.Option(min=0, help="Redundant experts, with --ranks.", show_default="0")
    ] = None,
    previous: Annotated[Path | None, typer.Option(help="Start from a placement that --output saved.")] = None,
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes. Each expert group stays on one.")] = 1,
    groups: Annotated[int, typer.Option(min=1, help="The number of groups of consecutive experts.")] = 1,
    output: Annotated[Path | None, typer.Option(help="A file for the placement; for many layers, a folder.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the chart into a .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
) -> None:
    """Compute an expert placement from recorded loads, and chart each rank's load before and after."""
    request = balance_command.Request(loads, ranks, redundant, previous, nodes, groups, output, plot)
    balance_command.run(request, as_json)


def main() -> None:
    warnings.showwarning = lambda message, *others, **keywords: complain("warning", str(message))
    try:
        app(prog_name="moe-backends")
    except (BackendError, ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        complain("error", str(error) or type(error).__name__)
        sys.exit(1)
