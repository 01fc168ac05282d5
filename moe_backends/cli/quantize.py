"""The `quantize` command: write a checkpoint with quantized experts, without loading the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_backends.base.checks import check_choice
from moe_backends.base.storage import user_path
from moe_backends.checkpoints.files import locate
from moe_backends.checkpoints.hub import HubOptions
from moe_backends.checkpoints.shards import parse_size
from moe_backends.cli.output import print_json, print_table, progress_bar
from moe_backends.cli.setup import Setup
from moe_backends.integrations.models import require_transformers
from moe_backends.quantization.formats import FORMATS, Quantization


@dataclass(frozen=True)
class Request:
    """The command's options. Each of `layers` is a text such as "0-3=w8a16"."""

    model: str
    out: Path
    quantization: str | None
    layers: Sequence[str]
    group_size: int | None
    requantize: bool
    max_shard_size: str
    hub: HubOptions


def run(request: Request, setup: Setup, as_json: bool) -> None:
    if request.quantization is None and not request.layers:
        raise ValueError("name a format, such as --quantization w4a16")
    default = _format("--quantization", request.quantization or "none", request.group_size)
    layers = {number: each for text in request.layers for number, each in _parse(text, request.group_size).items()}
    if request.group_size and not any(isinstance(each, Quantization) for each in (default, *layers.values())):
        raise ValueError(f"--group-size applies only to {', '.join(filter(_has_groups, FORMATS))}")
    size, folder = parse_size("--max-shard-size", request.max_shard_size), user_path(request.out)
    require_transformers()
    from moe_backends.integrations.transformers import accelerating, quantizing

    model = locate(request.model, request.hub)
    formats = dict.fromkeys(quantizing.layers_with_experts(model), default) | layers if layers else default
    options = accelerating.Options(formats, requantize=request.requantize)
    with progress_bar("quantizing") as progress:
        result = quantizing.quantize_checkpoint(model, folder, options, setup.device, size, progress)

    names = {number: each.name for number, each in sorted(result.formats.items())}
    before, after = result.bytes_before, result.bytes_after
    if as_json:
        sizes = {"bytes_before": before, "bytes_after": after}
        print_json({"folder": str(folder), "quant_method": result.method, "layers": names, **sizes})
        return
    counts = {name: list(names.values()).count(name) for name in names.values()}
    rows = [
        ["experts", ", ".join(f"{name} in {n} layer{'s' * (n > 1)}" for name, n in counts.items())],
        ["quant_method", result.method],
        ["before", _size(before)],
        ["after", f"{_size(after)} ({after / before:.0%})"],
    ]
    print_table(f"Wrote {folder}", [], rows)


def _parse(text: str, group_size: int | None) -> dict[int, Quantization | str | None]:
    match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?=(.+)", text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
    if not match or not numbers:
        raise ValueError(f"--layer must give layers and a format, such as 0=w8a16 or 0-3=none; got {text!r}")
    return dict.fromkeys(numbers, _format("the format of --layer", match[3], group_size))


def _format(option: str, name: str, group_size: int | None) -> Quantization | str | None:
    check_choice(option, name, [*FORMATS, "none"])
    if group_size and _has_groups(name):
        return Quantization(name, group_size=group_size)
    return None if name == "none" else name


def _has_groups(name: str) -> bool:
    return name in FORMATS and "scale_dtype" in FORMATS[name].options


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
