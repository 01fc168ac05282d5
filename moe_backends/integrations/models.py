"""Whole transformers models. That package is imported only when one of these is called."""

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_backends.backend import Backend
from moe_backends.base.checks import check_type
from moe_backends.base.devices import DeviceLike
from moe_backends.quantization.formats import Quantization

if TYPE_CHECKING:
    from moe_backends.integrations.transformers.report import Report
    from moe_backends.lora import Adapter


def accelerate(
    model: nn.Module,
    quantization: str | Quantization | None = None,
    *,
    backend: str | Backend | None = None,
    graphs: bool = True,
) -> "Report":
    """Replace a transformers model's MoE blocks in place, one at a time, freeing each one's old weights.

    Where a whole block cannot be taken, its routed experts are. Print the result to see what became of each.
    Raises, with nothing changed, if there is nothing that can be taken.
    With `graphs`, each layer on the `cuda` backend replays its decoding steps from a CUDA graph.
    """
    _prepare(graphs)
    from moe_backends.integrations.transformers.accelerating import accelerate

    report = accelerate(model, Quantization.of(quantization), backend)
    _allow_graphs(model, graphs)
    return report


def load_model(
    model: str | os.PathLike[str],
    device: DeviceLike = None,
    *,
    dtype: torch.dtype | None = None,
    quantization: str | Quantization | None = None,
    backend: str | Backend | None = None,
    graphs: bool = True,
) -> Any:
    """A folder or a hub id as an accelerated transformers model. Quantized experts are never expanded.

    Other quantized matrices, such as attention's, are expanded to `dtype`, by default the checkpoint's.
    `quantization` applies to the experts of a dense checkpoint. The model's `moe_report` is as `accelerate` gives it.
    """
    _prepare(graphs)
    from moe_backends.integrations.transformers.loading import load_model

    loaded = load_model(model, device, dtype, quantization, backend)
    _allow_graphs(loaded, graphs)
    return loaded


def load_adapter(model: nn.Module, adapter: "str | os.PathLike[str] | Adapter") -> int:
    """Add the expert part of a LoRA adapter to an accelerated model, and select it. Returns its number.

    Its tensors for other modules are not applied, and a warning says so.
    """
    from moe_backends.integrations.transformers.adapters import load_adapter

    return load_adapter(model, adapter)


def unload_adapter(model: nn.Module, number: int) -> None:
    """Free its room for later adapters. It must not be selected, and its number is not used again."""
    from moe_backends.integrations.transformers.adapters import unload_adapter

    unload_adapter(model, number)


def select_adapters(model: nn.Module, numbers: int | Sequence[int] | torch.Tensor) -> None:
    """From now on use one adapter for a whole batch, or one for each of its sequences. -1 is none."""
    from moe_backends.integrations.transformers.adapters import select_adapters

    select_adapters(model, numbers)


def _allow_graphs(model: nn.Module, enabled: bool) -> None:
    from moe_backends.integrations.transformers.modules import LayerModule

    for module in model.modules():
        if isinstance(module, LayerModule):
            module.graphs.enabled = enabled


def _prepare(graphs: bool) -> None:
    check_type("graphs", graphs, bool)
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("this needs transformers: pip install 'transformers>=5.17'")
