"""Reads the folders of releases. A case is a JSON file with a safetensors file of the same name."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import moe_backends as mb

ROOT = Path(__file__).parent


def find(pattern):
    """Returns the matching paths of all releases. An empty list would skip a test, so it is an error."""
    paths = sorted(ROOT.glob(f"v*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return paths


def case_id(path):
    return f"{path.relative_to(ROOT).parts[0]}-{path.stem}"


def read_case(path):
    """Returns the case's description, its state dict, and the inputs and outputs of its call."""
    tensors = load_file(path.with_suffix(".safetensors"))
    state, call = (
        {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        for prefix in ("state/", "call/")
    )
    return json.loads(path.read_text()), state, call


def make_config(keywords):
    """Returns the `MoEConfig` for keywords in their JSON form."""
    classes = {"router": mb.RouterConfig, "activation": mb.Activation, "quantization": mb.Quantization}

    def decode(name, value):
        if isinstance(value, dict):
            return classes[name](**{key: decode(key, item) for key, item in value.items()})
        return getattr(torch, value) if name.endswith("dtype") else value

    return mb.MoEConfig(**{name: decode(name, value) for name, value in keywords.items()})


def make_layer(case):
    """Returns an empty layer. A parallel one is shared by all ranks."""
    parallel = mb.Parallel(**{case["group"]: dist.group.WORLD}) if "group" in case else None
    return mb.MoELayer(make_config(case["config"]), "cpu", "portable", parallel)


def make_model(config):
    """Returns a randomly initialized transformers model that is not yet accelerated."""
    import transformers

    config = transformers.AutoConfig.for_model(**config)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def describe_adapter(adapter):
    """Returns what our own key in adapter_config.json affects, in JSON form."""
    layers = {
        str(number): {
            "is_partial": layer.is_partial,
            "order_is_guessed": layer.order_is_guessed,
            "scales": {role: each.scale for role in ("gate", "up", "down") if (each := getattr(layer, role))},
        }
        for number, layer in adapter.layers.items()
    }
    return {"layout": adapter.layout.value, "interleaved": adapter.interleaved, "gated": adapter.gated, **layers}


def assert_close(got, want, tolerance):
    error = mb.reference.relative_error(got, want)
    assert error <= tolerance, f"the relative L2 error is {error:.2e}, and the limit is {tolerance:.2e}"
