"""Saved models, and how other libraries open them."""

import contextlib
import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from tests.support.models import small_model

_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def aligned_model(family, dtype=torch.bfloat16, **options):
    """Return a small model whose sizes are multiples of every format's group, as other libraries require."""
    known = transformers.CONFIG_MAPPING[family]().to_dict()
    sizes = {"hidden_size": 256, **dict.fromkeys(_WIDTHS, 128), **dict.fromkeys(_COUNTS, 8)}
    model = small_model(family, **{key: size for key, size in sizes.items() if key in known} | options)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.mul_(0.3 if tensor.dim() > 1 and "embed" not in name else 1)
            tensor.data = tensor.data.to(dtype)
    model.config.dtype = dtype
    return model


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def settings_in(folder):
    return json.loads(Path(folder, "config.json").read_text()).get("quantization_config")


def open_stock(folder, **options):
    """Return the model that transformers loads, having checked that it used every tensor and missed none."""
    if (settings_in(folder) or {}).get("quant_method") == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    with mock.patch("torch.cuda.is_available", return_value=False):  # or it would keep FP8 for a kernel from the hub
        model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    return model


@contextlib.contextmanager
def restoring_conversion_rules():
    """Undo what the block registers with transformers."""
    conversion_mapping.get_checkpoint_conversion_mapping("mixtral")  # which builds the table
    registered = copy.copy(getattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", set()))
    with (
        mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache),
        mock.patch.object(conversion_mapping, "USER_REGISTERED_MAPPINGS", registered, create=True),
    ):
        yield


@contextlib.contextmanager
def per_expert_rule(model_type):
    """Register the rule that docs/formats.md gives for a family whose dense checkpoints stack the experts."""
    merge, halves = MergeModulelist(dim=0), ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    rules = [
        *(conversion_mapping.get_checkpoint_conversion_mapping(model_type) or []),
        WeightConverter(halves, "experts.gate_up_proj", [merge, Concatenate(dim=1)]),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [merge]),
    ]
    with restoring_conversion_rules():
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, rules, overwrite=True)
        yield
