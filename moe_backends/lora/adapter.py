"""A whole adapter, independent of the layout that it was stored in."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from moe_backends.base.checks import check_int, check_type
from moe_backends.lora.factors import LayerAdapter
from moe_backends.lora.formats.arranging import arrange
from moe_backends.lora.formats.layouts import Layout
from moe_backends.lora.formats.peft_config import peft_config
from moe_backends.lora.formats.writing import named_tensors, write_folder


class _Layers(Mapping[int, LayerAdapter]):
    def __init__(self, layers: Mapping[int, LayerAdapter]) -> None:
        check_type("layers", layers, Mapping)
        for number, layer in layers.items():
            check_int("each key of layers", number, 0)
            check_type(f"layers[{number}]", layer, LayerAdapter)
        self._layers = dict(sorted(layers.items()))

    def __getitem__(self, number: int) -> LayerAdapter:
        if number not in self._layers:
            known = ", ".join(map(str, self._layers)) or "none"
            raise KeyError(f"the adapter has no expert factors for layer {number!r}; the layers with some are: {known}")
        return self._layers[number]

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return f"<layers {list(self._layers)}>"


@dataclass(frozen=True, eq=False)
class Adapter:
    """From `load`, or built from factors of your own.

    Attributes:
        layers: By the number of the decoder layer.
        others: The tensors for anything but routed experts, by their names in the file.
        interleaved: Whether gate and up take turns in the base's fused rows. None if unknown.
        gated: Whether the base's experts have a gate. If None, they do where any layer has factors for one.
        other_scales: By module, for `others`. One that is not listed has the experts' usual scale.
        source_config: Its adapter_config.json. A conversion keeps what this says of the base and the task.
        layout: The one that it was read from.
    """

    layers: Mapping[int, LayerAdapter]
    others: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    interleaved: bool | None = None
    gated: bool | None = None
    other_scales: Mapping[str, float] = field(default_factory=dict, repr=False)
    source_config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    layout: Layout | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", _Layers(self.layers))

    def save(self, folder: str | os.PathLike[str], layout: Layout | str, *, uniform: bool = False) -> None:
        """Write a folder that does not exist yet, or is empty. It appears whole or not at all.

        Args:
            uniform: Give every module one rank and one alpha, for an engine that ignores PEFT's patterns.
                The layouts that PEFT does not read always have that.
        """
        arranged = arrange(self, Layout(layout), uniform)
        write_folder(Path(folder).expanduser(), peft_config(arranged), named_tensors(arranged))

    def config(self, layout: Layout | str, *, uniform: bool = True) -> dict[str, Any]:
        """The adapter_config.json for a layout; by default the one that goes with `export_adapter_weights`."""
        return peft_config(arrange(self, Layout(layout), uniform))
