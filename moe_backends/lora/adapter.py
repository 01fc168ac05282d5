"""A whole adapter, independent of the layout that it was stored in."""

import os
from dataclasses import dataclass
from typing import Any

from moe_backends.base.storage import user_path
from moe_backends.lora.factors import AdapterData
from moe_backends.lora.formats.config_writer import peft_config
from moe_backends.lora.formats.conversion import convert
from moe_backends.lora.formats.writing import named_tensors, write_folder
from moe_backends.lora.layouts import Layout


@dataclass(frozen=True, eq=False)
class Adapter(AdapterData):
    """A LoRA adapter for a whole model. Get one from `load`, or build one from your own factors.

    Attributes:
        layers: A `LayerAdapter` for each decoder layer's index.
        others: The tensors of all modules other than routed experts, by their names in the file.
        interleaved: Whether gate and up rows alternate in the base model's fused weights. None if unknown.
        gated: Whether the base model's experts have a gate projection. If None, they are assumed to have one if any
            layer has factors for it.
        other_scales: The scale of each module in `others`. An unlisted module gets the experts' most common scale.
        source_config: The adapter_config.json that was loaded. Saving keeps its base model and task settings.
        layout: The layout that the adapter was loaded from.
    """

    def save(self, folder: str | os.PathLike[str], layout: Layout | str, *, uniform: bool = False) -> None:
        """Write the adapter to a new or empty folder, atomically: a failure leaves nothing behind.

        Args:
            uniform: Give every module the same rank and alpha, for an engine that ignores PEFT's `rank_pattern` and
                `alpha_pattern`. The layouts that PEFT does not read are always uniform.
        """
        converted = convert(self, Layout(layout), uniform)
        write_folder(user_path(folder), peft_config(converted), named_tensors(converted))

    def config(self, layout: Layout | str, *, uniform: bool = True) -> dict[str, Any]:
        """Return the adapter_config.json for a layout. With `uniform`, it matches `export_adapter_weights`."""
        return peft_config(convert(self, Layout(layout), uniform))
