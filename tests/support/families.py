"""Small MoE blocks from transformers' own classes."""

import importlib
import inspect
import re

import pytest
import torch
import transformers

_SMALL = {
    "hidden_size": 32,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], 24),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 40),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 16),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"], 3),
    "zero_expert_num": 4,
}


def small_config(model_type, **options):
    """Return a config with small sizes. `model_type` is a config class or its name."""
    if isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    config = transformers.CONFIG_MAPPING[model_type]() if isinstance(model_type, str) else model_type()
    for key, value in ({key: _SMALL[key] for key in _SMALL.keys() & config.to_dict()} | options).items():
        setattr(config, key, [value] * 2 if key not in options and isinstance(vars(config).get(key), list) else value)
    config._experts_implementation = "eager"
    return config


def small_module(config, pattern):
    """Build the family's first class whose name matches `pattern`, with random weights that give unit-scale outputs."""
    modeling = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    kind = next(kind for name, kind in vars(modeling).items() if re.search(pattern, name) and inspect.isclass(kind))
    takes_layer = "layer_idx" in inspect.signature(kind).parameters
    module = kind(config, layer_idx=config.num_hidden_layers - 1) if takes_layer else kind(config)
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.2)
    return module.eval().float()


def randn_routes(tokens, experts, top_k):
    return torch.rand(tokens, experts).topk(top_k).indices, torch.rand(tokens, top_k)
