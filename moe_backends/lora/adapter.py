"""A whole adapter, independent of the layout that it was stored in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_backends.lora.factors import AdapterData
from moe_backends.lora.formats.config_writer import peft_config
from moe_backends.lora.formats.conversion import arrange
from moe_backends.lora.formats.writing import named_tensors, write_folder
from moe_backends.lora.layouts import Layout


@dataclass(frozen=True, eq=False)
class Adapter(AdapterData):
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
