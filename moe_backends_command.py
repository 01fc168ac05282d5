"""The `moe-backends` command: its entry point, commands and options. The commands' work is in `moe_backends.cli`.

Importing any part of the package imports torch, which takes seconds and may fail. So this module is outside the
package, and each command imports its implementation when it runs. Help and usage errors need neither.
"""

import functools
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

# The names that help lists. A test compares them with the package's own tables.
SHAPES = "granite-1b", "olmoe", "qwen3-30b", "qwen3-next", "deepseek-v3-tp8", "mixtral-8x7b"
FORMATS = (
    "fp8-block", "w8a8-fp8", "w8a8-int8", "w8a16", "w4a16", "w4a8",
    "mxfp8", "mxfp4", "w4a4-mxfp4", "nvfp4", "w4a4-nvfp4",
)  # fmt: skip
DTYPES = "bfloat16", "float16", "float32", "bf16", "fp16", "fp32"
LAYOUTS = "per-expert", "fused", "shared-outer", "stacked-3d", "moe-shared-loras"

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"

app = typer.Typer(
    help="One Mixture-of-Experts layer for PyTorch, with the same answer on every device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
lora = typer.Typer(help="Describe and convert LoRA adapters for experts.", no_args_is_help=True)
app.add_typer(lora, name="lora")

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
_sampling_option = functools.partial(typer.Option, rich_help_panel="Sampling")
_loading_option = functools.partial(typer.Option, rich_help_panel="Loading")
_path_option = functools.partial(typer.Option, metavar="PATH")  # for a str, since a Path drops a trailing slash
Source = Annotated[str, typer.Argument(help="An adapter's folder or hub id.")]
Base = Annotated[
    str | None, typer.Option(help="The folder or hub id of its base model.", show_default="from its config")
]
Interleaved = Annotated[
    bool | None,
    typer.Option(
        help="Whether the base model interleaves gate and up rows, as gpt-oss does.", show_default="from its base model"
    ),
]


def main() -> None:
    app(prog_name="moe-backends")


def _command(group: typer.Typer) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a command to `group`. The command prints each warning and error as one line."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def call(**options: Any) -> None:
            _import_torch(is_doctor=function.__name__ == "doctor")
            from moe_backends.cli.output import reporting_problems

            with reporting_problems():
                function(**options)

        return group.command()(call)

    return register


def _import_torch(is_doctor: bool) -> None:
    """Import torch. If a device extension breaks that, say so and exit, after running `doctor` without extensions.

    torch imports every installed device extension and fails if one does, as torch_npu does without its driver.
    """
    try:
        import torch  # noqa: F401
    except RuntimeError as error:
        if _AUTOLOAD not in str(error) or os.environ.get(_AUTOLOAD) == "0":
            raise
        print(f"error: torch cannot be imported: {error} ({error.__cause__})", file=sys.stderr, flush=True)
        if not is_doctor:
            sys.exit("Run `moe-backends doctor` to see how to fix this.")
        subprocess.run(
            [sys.executable, "-P", "-m", "moe_backends.cli", *sys.argv[1:]], env=os.environ | {_AUTOLOAD: "0"}
        )
        sys.exit(1)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(importlib.metadata.version("moe-backends"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@_command(app)
def doctor(as_json: Json = False) -> None:
    """Show the devices, the backends, and why each is or is not chosen."""
    from moe_backends.cli import doctor as doctor_command

    if not doctor_command.report(as_json):
        raise typer.Exit(1)


@_command(app)
def check(
    backend: Backend = None,
    device: Device = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("-k", metavar="PATTERN", help="Run only the cases whose names contain this. May be repeated."),
    ] = None,
    report: Annotated[
        str | None, _path_option(help="Write versions, results and a few timings to this JSON file, to send to us.")
    ] = None,
    junit: Annotated[str | None, _path_option(help="Write the results to this file as JUnit XML.")] = None,
    matrix: Annotated[str | None, _path_option(help="Write the support matrix to this Markdown file.")] = None,
    as_json: Json = False,
) -> None:
    """Test a backend against the reference on everything that it declares."""
    from moe_backends.cli import check as check_command
    from moe_backends.testing.subject import Subject

    request = check_command.Request(patterns or (), junit, matrix, report)
    if not check_command.run(Subject.find(backend, device), request, as_json):
        raise typer.Exit(1)


@_command(app)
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
    from moe_backends.cli import measure
    from moe_backends.cli.setup import Setup

    if not measure.run(shape, tokens, Setup.parse(dtype, device, backend, quantization), as_json):
        raise typer.Exit(1)


@_command(app)
def bench(
    shapes: Annotated[list[str] | None, typer.Argument(help=_SHAPE_HELP, show_default="granite-1b")] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Comma-separated token counts.", show_default="1,16,128,1024; on a GPU 8192 too")
    ] = None,
    stock: Annotated[bool, typer.Option(help="Also time transformers' stock block on the same weights.")] = True,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Time layers over a range of token counts, from router logits to the summed output."""
    from moe_backends.cli import measure
    from moe_backends.cli.setup import Setup

    setup = Setup.parse(dtype, device, backend, quantization)
    if not measure.bench(shapes or ["granite-1b"], tokens, stock, setup, as_json):
        raise typer.Exit(1)


@_command(app)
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
    from moe_backends.cli import tune as tune_command
    from moe_backends.cli.setup import Setup

    request = tune_command.Request(shapes, tokens, tensor_ranks, expert_ranks, dispatch, round_per_shard)
    tune_command.run(request, Setup.parse(dtype, device, backend, quantization), as_json)


@_command(app)
def generate(
    model: Annotated[str, typer.Argument(help="A model folder or hub id.")],
    prompt: Annotated[str, typer.Argument(help="A question, or text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 128,
    chat: Annotated[bool, typer.Option(help="Wrap the prompt in the model's chat template, if it has one.")] = True,
    adapter: Annotated[str | None, typer.Option(help="The folder or hub id of an expert LoRA adapter.")] = None,
    static_cache: Annotated[
        bool, typer.Option("--static-cache", help="Use a KV cache of fixed size, which compiles decoding on a GPU.")
    ] = False,
    temperature: Annotated[float | None, _sampling_option(help="Sample at this temperature. 0 is greedy.")] = None,
    top_p: Annotated[
        float | None, _sampling_option(help="Sample from the likeliest tokens whose probabilities sum to this.")
    ] = None,
    top_k: Annotated[int | None, _sampling_option(help="Sample from this many likeliest tokens. 0 is all.")] = None,
    min_p: Annotated[
        float | None, _sampling_option(help="Sample from tokens with at least this fraction of the top probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _sampling_option(help="Above 1, tokens that have appeared become less likely.")
    ] = None,
    seed: Annotated[int | None, _sampling_option(help="Make sampling repeatable.", show_default="random")] = None,
    offload: Annotated[
        bool, _loading_option("--offload", help="Run the experts that do not fit on the GPU on the CPU.")
    ] = False,
    device_map: Annotated[
        str | None, _loading_option(help="As in transformers: a strategy such as auto, a device, or a JSON object.")
    ] = None,
    max_memory: Annotated[
        str | None, _loading_option(help="Limits for --offload or --device-map auto, such as 0=20GiB,cpu=60GiB.")
    ] = None,
    offload_folder: Annotated[Path | None, _loading_option(help="A folder for weights that go to disk.")] = None,
    requantize: Annotated[
        bool, _loading_option("--requantize", help="Convert a quantized checkpoint's experts to --quantization.")
    ] = False,
    dtype: Dtype = None,
    quantization: Quantization = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Stream text from a transformers model whose experts run on a backend. Decoding is greedy by default."""
    from moe_backends.cli import generate as generate_command
    from moe_backends.cli.device_map import DeviceMap
    from moe_backends.cli.sampling import Sampling
    from moe_backends.cli.setup import Setup

    sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty, seed)
    devices = DeviceMap.parse(device, device_map, max_memory, offload_folder, offload)
    request = generate_command.Request(
        model, prompt, max_new_tokens, chat, adapter, static_cache, sampling, devices, requantize
    )
    generate_command.generate(request, Setup.parse(dtype, device, backend, quantization), as_json)


@_command(app)
def quantize(
    model: Annotated[str, typer.Argument(help="A model folder or hub id.")],
    out: Annotated[Path, typer.Argument(help="The folder to write. A checkpoint that is there already is replaced.")],
    quantization: Annotated[str | None, typer.Option(help=f"The experts' format: {', '.join(FORMATS)}.")] = None,
    layer: Annotated[
        list[str] | None, typer.Option(help="Another format for some layers: 0=w8a16, 0-3=none. May be repeated.")
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(min=32, help="Columns per scale in w8a16, w4a16 and w4a8.", show_default="128")
    ] = None,
    requantize: Annotated[bool, typer.Option("--requantize", help="Convert experts that are quantized.")] = False,
    max_shard_size: Annotated[str, typer.Option(help="The size of a shard. One is held in memory.")] = "250MB",
    device: Device = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    token: Annotated[str | None, typer.Option(help="A token for the hub.", show_default="your login's")] = None,
    cache_dir: Annotated[Path | None, typer.Option(help="The hub's cache.", show_default="the usual one")] = None,
    local_files_only: Annotated[bool, typer.Option("--local-files-only", help="Use only the cache.")] = False,
    as_json: Json = False,
) -> None:
    """Write a copy of a model with quantized experts. The model does not have to fit in memory."""
    from moe_backends.checkpoints.hub import HubOptions
    from moe_backends.cli import quantize as quantize_command
    from moe_backends.cli.setup import Setup

    hub = HubOptions(revision, token, cache_dir, local_files_only)
    request = quantize_command.Request(
        model, out, quantization, layer or [], group_size, requantize, max_shard_size, hub
    )
    quantize_command.run(request, Setup.parse(None, device, None), as_json)


@_command(app)
def balance(
    loads: Annotated[str, typer.Argument(help="JSON: a list of each expert's load, or one such list for each layer.")],
    ranks: Annotated[int | None, typer.Option(min=1, help="Start from the default placement on N ranks.")] = None,
    redundant: Annotated[
        int | None, typer.Option(min=0, help="Redundant experts, with --ranks.", show_default="0")
    ] = None,
    previous: Annotated[str | None, _path_option(help="Start from a placement that --output saved.")] = None,
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes. Each expert group stays on one.")] = 1,
    groups: Annotated[int, typer.Option(min=1, help="The number of groups of consecutive experts.")] = 1,
    output: Annotated[str | None, _path_option(help="A file for the placement; for many layers, a folder.")] = None,
    plot: Annotated[str | None, _path_option(help="Also draw the chart into a .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
) -> None:
    """Compute an expert placement from recorded loads, and chart each rank's load before and after."""
    from moe_backends.cli import balance as balance_command

    request = balance_command.Request(loads, ranks, redundant, previous, nodes, groups, output, plot)
    balance_command.run(request, as_json)


@_command(lora)
def inspect(adapter: Source, base: Base = None, interleaved: Interleaved = None, as_json: Json = False) -> None:
    """Check an adapter, and show its layout, ranks, scales and shared factors."""
    from moe_backends.cli import lora as lora_command

    lora_command.inspect(adapter, base, interleaved, as_json)


@_command(lora)
def convert(
    adapter: Source,
    output: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    layout: Annotated[str, typer.Option("--layout", "--to", help=f"One of {', '.join(LAYOUTS)}.")],
    base: Base = None,
    interleaved: Interleaved = None,
    uniform: Annotated[
        bool, typer.Option("--uniform", help="One rank and alpha for all modules, also in PEFT's layouts.")
    ] = False,
) -> None:
    """Write a copy of an adapter in another layout."""
    from moe_backends.cli import lora as lora_command

    lora_command.convert(adapter, output, layout, base, interleaved, uniform)
