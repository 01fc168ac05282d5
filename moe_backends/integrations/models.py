"""The public functions for whole transformers models. They import transformers only when they are called."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_backends.backend import Backend
from moe_backends.base.checks import check_type
from moe_backends.base.devices import DeviceLike
from moe_backends.checkpoints.files import locate
from moe_backends.checkpoints.hub import HubOptions
from moe_backends.offload.options import Offload
from moe_backends.parallel.options import Parallel
from moe_backends.quantization.formats import Quantization

if TYPE_CHECKING:
    from moe_backends.integrations.transformers.report import Report
    from moe_backends.lora import Adapter

Formats = str | Quantization | Mapping[int, str | Quantization | None] | None


def accelerate(
    model: nn.Module,
    quantization: Formats = None,
    *,
    backend: str | Backend | None = None,
    graphs: bool = True,
    parallel: Parallel | None = None,
    requantize: bool = False,
) -> "Report":
    """Make a transformers model run its MoE blocks on `MoELayer`s, in place. Print the result to see each block's fate.

    Dense weights stay where they are, under their stock names. Weights that are quantized or sharded are replaced one
    block at a time. Where a whole block cannot be taken, its routed experts are. If nothing can be taken, this raises
    and changes nothing.

    Args:
        quantization: A format, or a mapping from decoder layers' numbers to formats. Other layers stay dense.
        graphs: Whether each layer on the `cuda` backend replays its decode steps from a CUDA graph.
        parallel: The ranks among which to divide the experts. Every rank must call this with the same model.
        requantize: Convert blocks that are accelerated already to `quantization`, even if they are quantized.
    """
    require_transformers()
    from moe_backends.integrations.transformers import accelerating

    return accelerating.accelerate(model, accelerating.Options(quantization, backend, graphs, parallel, requantize))


def restore(model: nn.Module) -> None:
    """Undo `accelerate`. Quantized experts are dequantized. Sharded ones are gathered, so all ranks must call it."""
    require_transformers()
    from moe_backends.integrations.transformers import restoring

    restoring.restore(model)


def load_model(
    model: str | os.PathLike[str],
    device: DeviceLike = None,
    *,
    dtype: torch.dtype | str | None = None,
    quantization: Formats = None,
    backend: str | Backend | None = None,
    graphs: bool = True,
    parallel: Parallel | None = None,
    requantize: bool = False,
    offload: Offload | str | None = None,
    device_map: str | int | torch.device | Mapping[str, Any] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Any:
    """Load a folder or a hub id as an accelerated transformers model. Quantized experts stay quantized.

    Other quantized matrices, such as attention's, are dequantized to `dtype`. The model's `moe_report` is the report
    that `accelerate` returns. The arguments from `device_map` on are as in transformers' `from_pretrained`.

    Args:
        dtype: None or "auto" for the checkpoint's.
        quantization: As in `accelerate`. It applies to dense experts, and with `requantize` to quantized ones too.
        parallel: The ranks among which to divide the experts. Each reads only its own.
        offload: "auto" keeps the experts in host memory if the model does not fit on `device` or within `max_memory`,
            with as many of them resident as do fit. An `Offload` gives that number.
    """
    require_transformers()
    from moe_backends.integrations.transformers import accelerating, adapters, loading

    options = accelerating.Options(quantization, backend, graphs, parallel, requantize)
    devices = loading.Devices(device, device_map, max_memory, offload_folder, offload)
    location = locate(model, HubOptions(revision, token, cache_dir, local_files_only))
    loaded = loading.load_model(location, dtype, options, devices, attn_implementation)
    adapters.warn_of_trained(location)
    return loaded


def update_weights(model: nn.Module, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Write tensors into a model in place, quantizing them where it is quantized. Captured graphs stay valid.

    Names are those of the stock model or of its checkpoint, in any order. Each tensor is written whole or refused. An
    error's `written` attribute lists the names that were written before it. Every rank is given whole tensors.
    """
    require_transformers()
    from moe_backends.integrations.transformers import updating

    updating.update_weights(model, named_tensors)


def load_adapter(model: nn.Module, adapter: "str | os.PathLike[str] | Adapter", *, trainable: bool = False) -> int:
    """Add the expert part of a LoRA adapter to an accelerated model, and select it. Return its number.

    Its tensors for other modules are not applied, and a warning says so.

    Args:
        trainable: Go on training it, as after `lora.add_trainable`.
    """
    from moe_backends.integrations.transformers import adapters, patches

    with changing(model):
        check_type("trainable", trainable, bool)
        if trainable:
            patches.install_for_training()
        return adapters.load_adapter(model, adapter, trainable)


def unload_adapter(model: nn.Module, number: int) -> None:
    """Remove an adapter that is not selected. Later adapters reuse its memory, but not its number."""
    from moe_backends.integrations.transformers.adapters import unload_adapter

    with changing(model):
        unload_adapter(model, number)


def select_adapters(model: nn.Module, numbers: int | Sequence[int] | torch.Tensor) -> None:
    """From now on use one adapter for a whole batch, or one for each of its sequences. -1 is none."""
    from moe_backends.integrations.transformers.adapters import select_adapters

    with changing(model):
        select_adapters(model, numbers)


def changing(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which no other thread is calling `model`."""
    require_transformers()
    from moe_backends.integrations.transformers.model_guard import changes_of

    check_type("model", model, nn.Module)
    return changes_of(model)()


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17'")
