"""Naming a converted adapter's tensors for its layout, and writing them to a folder."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moe_backends.base.scratch import scratch_folder
from moe_backends.base.storage import output_folder, write_atomically
from moe_backends.lora.algebra import broadcast
from moe_backends.lora.formats.config_reader import CONFIG_FILE, TENSOR_FILE
from moe_backends.lora.formats.conversion import ConvertedAdapter, ConvertedLayer
from moe_backends.lora.formats.names import PREFIX
from moe_backends.lora.layouts import Layout

Named = tuple[str, torch.Tensor]


def named_tensors(converted: ConvertedAdapter) -> Iterator[Named]:
    """Yield each tensor with its name in the file. Each is a contiguous copy, made only when it is yielded."""
    for layer in converted.layers:
        tensors = (
            _fused_tensors(layer, converted)
            if converted.layout.fuses_gate_and_up
            else _unfused_tensors(layer, converted.layout)
        )
        for name, tensor in tensors:
            yield f"{PREFIX}{layer.block}.experts.{name}.weight", _copy(tensor)
    for name, tensor in converted.others.items():
        yield name, _copy(tensor)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _fused_tensors(layer: ConvertedLayer, converted: ConvertedAdapter) -> Iterator[Named]:
    is_flat = converted.layout is Layout.FUSED
    for wrapper, factors in zip(("base_layer.", "")[-len(layer.factors) :], layer.factors.values(), strict=True):
        a, b = broadcast(factors.a, layer.count), broadcast(factors.b, layer.count)
        if is_flat and converted.base.peft_transposes:
            a, b = b.mT, a.mT
        b = b.permute(1, 2, 0)
        yield f"{wrapper}lora_A", a.flatten(0, 1) if is_flat else a
        yield f"{wrapper}lora_B", b.flatten(1) if is_flat else b


def _unfused_tensors(layer: ConvertedLayer, layout: Layout) -> Iterator[Named]:
    experts = list(range(layer.count))
    if layer.is_partial:
        stacks = [broadcast(stack, layer.count) for each in layer.factors.values() for stack in (each.a, each.b)]
        experts = [expert for expert in experts if any(stack[expert].any() for stack in stacks)] or experts
    for role, factors in layer.factors.items():
        for side, stack in (("A", factors.a), ("B", factors.b)):
            name, stack = f"{layer.module_names[role]}.lora_{side}", broadcast(stack, layer.count)
            if layout.shares_outer and (role == "down") == (side == "B"):
                yield name, stack[:1]
            elif layout is Layout.MOE_SHARED_LORAS:
                yield name, stack
            else:
                yield from ((f"{expert}.{name}", stack[expert]) for expert in experts)


def check_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"cannot write {folder}: it exists already; name a new or empty folder")


def write_folder(folder: Path, config: Mapping[str, Any], tensors: Iterable[Named]) -> None:
    """Write a temporary folder and then rename it, so that a failure leaves nothing behind."""
    check_new_folder(folder)
    target = folder.resolve()
    try:
        with output_folder(target.parent), scratch_folder(target.parent) as temporary:
            write_atomically(temporary / CONFIG_FILE, f"{json.dumps(config, indent=2)}\n".encode())
            save_file({name: tensor.cpu() for name, tensor in tensors}, temporary / TENSOR_FILE, {"format": "pt"})
            shutil.copymode(temporary / CONFIG_FILE, temporary / TENSOR_FILE)  # safetensors ignores the umask
            with (temporary / TENSOR_FILE).open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from error
