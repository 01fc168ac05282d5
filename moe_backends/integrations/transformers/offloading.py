"""Working with weights that the Accelerate library has offloaded to the CPU or to disk."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from moe_backends.base.scratch import scratch_folder
from moe_backends.integrations.transformers.stock import accelerate_hooks
from moe_backends.layer import MoELayer


def offload_hook(module: nn.Module) -> Any:
    """Return the hook that offloads this module's tensors, or None."""
    return next((hook for hook in accelerate_hooks(module) if getattr(hook, "offload", False)), None)


@contextlib.contextmanager
def onloaded(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Bring the offloaded tensors of `modules` to their execution device, as calling the modules would."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if (hook := offload_hook(module)) and any(tensor.is_meta for tensor in tensors):
                hook.pre_forward(module)
                stack.callback(hook.post_forward, module, None)
        yield


def forget(module: nn.Module, name: str) -> None:
    """Make Accelerate drop its copy of an offloaded tensor that the module no longer has."""
    if hook := offload_hook(module):
        hook.original_devices.pop(name, None)
        store = getattr(hook.weights_map, "dataset", hook.weights_map)
        in_memory = getattr(store, "state_dict", store)
        in_memory.pop(getattr(hook.weights_map, "prefix", "") + name, None)


def offload_layer(layer: MoELayer, folder: str | Path | None) -> None:
    """Offload the weights that a layer owns: to a file in `folder`, or with None to CPU memory."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for module in (layer.experts, layer.shared):
        if module is not None and module.lender is None:
            tensors = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
            if folder is not None:
                tensors = _on_disk(tensors, Path(folder))
            add_hook_to_module(module, AlignDevicesHook(layer.device, True, weights_map=tensors, offload_buffers=True))


def _on_disk(tensors: dict[str, torch.Tensor], folder: Path) -> dict[str, torch.Tensor]:
    """Return copies that are mapped from a deleted file, so that its space is freed with them or with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        save_file(tensors, path := scratch / "experts.safetensors")
        return load_file(path)  # which maps the file and reads nothing yet


def offload_folder(module: nn.Module, name: str) -> Path | None:
    """Return the folder that an offloaded tensor is in, or None if it is in CPU memory or in a checkpoint."""
    weights = offload_hook(module).weights_map
    store, key = getattr(weights, "dataset", weights), getattr(weights, "prefix", "") + name
    folder = getattr(store, "save_folder", None)
    return Path(folder) if folder and key not in store.state_dict else None
