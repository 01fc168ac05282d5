"""What `save_pretrained` and the quantize command share: how a model's quantized experts are named and described."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from moe_backends.checkpoints.methods import QuantizedPart
from moe_backends.checkpoints.names import is_shared, layer_number
from moe_backends.checkpoints.writer import PROJECTIONS, ExpertEncoder
from moe_backends.integrations.transformers.blocks import find_blocks

_ROLES = {"w1": "gate", "w3": "up", "w2": "down"} | {name: role for role, name in PROJECTIONS.items()}


def expert_encoder(model: Any, parts: Sequence[QuantizedPart]) -> ExpertEncoder:
    """Return the encoder for these parts of a model, and warn if other libraries will not open its output."""
    quantized = {part.layer for part in parts if not part.is_shared}
    dense = [f"{block.name}.experts" for block in find_blocks(model) if layer_number(block.name) not in quantized]
    projections = _per_expert_names(model)
    encoder = ExpertEncoder(parts, PROJECTIONS | projections, dense)
    if encoder.reason:
        warnings.warn(f"only moe_backends will open this checkpoint, because {encoder.reason}", stacklevel=2)
    elif not projections and encoder.method != "mxfp4":
        warnings.warn(
            f"transformers has no rule for the quantized experts of {model.config.model_type}, so its from_pretrained "
            "will report them as missing and make them random; open this checkpoint with moe_backends.load_model or "
            "vLLM, or register the rule that docs/formats.md gives",
            stacklevel=2,
        )
    return encoder


def dense_modules(model: nn.Module, parts: Sequence[QuantizedPart], shapes: Mapping[str, list[int]]) -> Iterable[str]:
    """Yield the modules with matrices that are not quantized. `shapes` has all the tensors of the checkpoint.

    transformers goes by the model's names and vLLM by the checkpoint's, so both are given.
    """
    scaled = {name.rpartition(".")[0] for name in shapes if ".weight_scale" in name}
    for name, shape in shapes.items():
        module, _, key = name.rpartition(".")
        if key == "weight" and len(shape) > 1 and module not in scaled:
            yield module
    shared = {part.layer for part in parts if part.is_shared}
    for name, linear in model.named_modules():
        is_quantized = layer_number(name) in shared and any(map(is_shared, name.split(".")))
        if isinstance(linear, nn.Linear) and not is_quantized:
            yield name


def _per_expert_names(model: Any) -> dict[str, str]:
    """Return the names, by role, of the per-expert matrices that transformers merges when it loads this family."""
    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    patterns = (pattern.replace("\\", "") for each in converters for pattern in each.source_patterns)
    names = (match[1] for pattern in patterns if (match := re.search(r"experts\.\*\.(\w+)\.weight", pattern)))
    return {_ROLES[name]: name for name in names if name in _ROLES}
