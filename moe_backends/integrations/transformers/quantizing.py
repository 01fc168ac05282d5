"""Quantizing a checkpoint into a new folder, one expert or one other module at a time."""

import os
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from moe_backends.base.storage import read_json, read_utf8
from moe_backends.checkpoints.files import TEXT_FILES, Location, find_file, list_files
from moe_backends.checkpoints.methods import QuantizedPart
from moe_backends.checkpoints.names import layer_number, split_name
from moe_backends.checkpoints.non_experts import dense_tensors
from moe_backends.checkpoints.reader import LayerReader
from moe_backends.checkpoints.shards import ShardWriter
from moe_backends.checkpoints.staging import QUANTIZATION_FILES, set_quantization, staged, write_config
from moe_backends.checkpoints.writer import ExpertEncoder
from moe_backends.integrations.transformers import fingerprints
from moe_backends.integrations.transformers.accelerating import Options
from moe_backends.integrations.transformers.blocks import find_blocks
from moe_backends.integrations.transformers.exporting import dense_modules, expert_encoder
from moe_backends.integrations.transformers.planning import BlockPlan, ModelPlan, build_skeleton, plan_model
from moe_backends.layer.experts import quantized
from moe_backends.parallel.sharding import Shard
from moe_backends.quantization.formats import Quantization
from moe_backends.specs import experts_specs

# The dense weights in any format, and their indices. Copies would be large, and a reader might prefer them.
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data)(\.index(\..+)?\.json)?")
# Unmapping the inputs frees memory, but reopening one parses its whole header. So small tensors share one unmapping.
_UNMAP_BYTES = 2**22

Progress = Callable[[int, int], None]
"""Takes the number of experts and other modules that are done, and the number of all."""


class Result(NamedTuple):
    """What was written. The sizes are those of the weight files, and `formats` has the quantized decoder layers."""

    bytes_before: int
    bytes_after: int
    method: str
    formats: dict[int, Quantization]


def layers_with_experts(model: Location) -> list[int]:
    numbers = {layer_number(block.name) for block in find_blocks(build_skeleton(model, None)[1])}
    return sorted(number for number in numbers if number is not None)


@torch.no_grad()
def quantize_checkpoint(
    model: Location, folder: Path, options: Options, device: torch.device, max_shard_size: int, progress: Progress
) -> Result:
    """Write the checkpoint that `load_model` reopens as it would load `model` with `options`."""
    _check_destination(folder, source := find_file(model, "config.json").parent)
    plan = plan_model(model, None, options, device)
    jobs = _quantized_parts(plan, options)
    extras = {name: find_file(model, name) for name in list_files(model) if _is_copied(name)}
    sources = [find_file(model, name) for name in sorted(set(plan.files.shards.values()))]
    _check_no_link_into(folder, [find_file(model, "config.json"), plan.files.listing, *sources, *extras.values()])
    parts = [part for part, _ in jobs]
    encoder = expert_encoder(plan.skeleton, parts)
    texts = {name: read_utf8(path) for name, path in extras.items() if TEXT_FILES.fullmatch(name)}

    with staged(folder) as stage:
        shards = ShardWriter(stage, max_shard_size)
        _write_tensors(plan, jobs, encoder, shards, device, progress)
        shapes, config = shards.finish(), read_json(find_file(model, "config.json"))
        size = sum(path.stat().st_size for path in stage.glob("*.safetensors"))
        set_quantization(config, encoder.config(dense_modules(plan.skeleton, parts, shapes)))
        write_config(stage, config)
        for name, path in extras.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if name in texts:
                (stage / name).write_bytes(texts[name])
            else:
                shutil.copyfile(path, stage / name)
        if fingerprints.has_trained(source):
            fingerprints.record(stage)
    if others := sorted(set(filter(TEXT_FILES.fullmatch, os.listdir(folder))) - {"config.json", *extras}):
        warnings.warn(
            f"{folder} already had {', '.join(others)}, which {model} lacks. transformers reads those files, so "
            "delete them if they belong to another model",
            stacklevel=1,
        )
    formats = {part.layer: part.quantization for part in parts if not part.is_shared}
    return Result(sum(path.stat().st_size for path in sources), size, encoder.method, formats)


def _quantized_parts(plan: ModelPlan, options: Options) -> list[tuple[QuantizedPart, BlockPlan]]:
    """Return the parts that will be quantized, including those that are quantized already."""
    jobs = []
    for block in find_blocks(plan.skeleton):
        number, own = layer_number(block.name), plan.blocks.get(block.name)
        if own is not None and number is not None:
            specs = enumerate(experts_specs(own.reader.config))
            jobs += [(QuantizedPart(number, i == 1, spec, own.names), own) for i, spec in specs if spec.quantization]
        elif options.format_of(block):
            raise ValueError(
                f"the experts of {block.name} are stored in a layout that only transformers reads, so they cannot be "
                "quantized on disk; pass quantization= to load_model, which quantizes them in memory"
            )
    if not jobs:
        raise ValueError("no layer is given a format, so there is nothing to quantize")
    return jobs


def _write_tensors(
    plan: ModelPlan,
    jobs: list[tuple[QuantizedPart, BlockPlan]],
    encoder: ExpertEncoder,
    shards: ShardWriter,
    device: torch.device,
    progress: Progress,
) -> None:
    taken = {name for part, own in jobs for name in own.tensors("shared" if part.is_shared else "experts")}
    modules = defaultdict(list)
    for name in plan.files.shards:
        if name not in taken:
            modules[split_name(name)[0]].append(name)
    experts = [(part, own.reader, index) for part, own in jobs for index in range(part.spec.num_local_experts)]

    def pieces() -> Iterator[dict[str, torch.Tensor]]:
        for names in modules.values():
            yield dense_tensors(plan.files, plan.scheme, names, plan.dtype)
        for part, reader, index in experts:
            yield encoder.encode(part, index, quantized(part.spec, _read_expert(part, reader, index), device))

    written = 0
    for done, tensors in enumerate(pieces(), 1):
        shards.add(tensors)
        written += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()  # they may be views, which would keep the files mapped
        if written >= _UNMAP_BYTES:
            plan.files.close()
            written = 0
        progress(done, len(modules) + len(experts))


def _read_expert(part: QuantizedPart, reader: LayerReader, index: int) -> dict[str, torch.Tensor]:
    whole = Shard.whole(part.spec)
    tensors = reader.shared_expert(whole) if part.is_shared else reader.expert(index, whole)
    layouts = part.spec.tensors  # as a layer does, convert scales to the dtype of the format
    return {name: t.to(layouts[name].dtype) if name.endswith("_scale") else t for name, t in tensors.items()}


def _is_copied(name: str) -> bool:
    # An adapter's config is copied, and is of no use without its weights.
    if name.removeprefix(f"{fingerprints.TRAINED_FOLDER}/") == "adapter_model.safetensors":
        return True
    return name != "config.json" and name not in QUANTIZATION_FILES and not _WEIGHTS.fullmatch(name)


def _check_destination(folder: Path, source: Path) -> None:
    real = folder.resolve()
    if _is_within(real, source):
        raise ValueError(f"{folder} is the model's own folder or is inside it; name a folder outside {source}")
    if any(path.name.startswith("models--") and (path / "snapshots").is_dir() for path in (real, *real.parents)):
        raise ValueError(f"{folder} is in the hub's cache, whose files must not change; name a folder outside it")


def _check_no_link_into(folder: Path, inputs: list[Path]) -> None:
    """Raise if an input is directly in `folder`, or is a link that leads there or through there."""
    for start in inputs if folder.is_dir() else ():
        path = start
        while not path.parent.samefile(folder) and path.is_symlink():
            path = path.parent / os.readlink(path)
        if path.parent.samefile(folder):
            raise ValueError(f"{start} is a link into {folder}, so writing there could overwrite it; name another")


def _is_within(path: Path, folder: Path) -> bool:
    return any(each.exists() and each.samefile(folder) for each in (path, *path.parents))
