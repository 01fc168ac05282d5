"""Small adapters, in memory and on disk, and the weight updates that they represent."""

import json

import torch
from safetensors.torch import save_file

from moe_backends import lora

E, H, WIDTH, R = 4, 12, 6, 2  # H is twice the width, so gate and up together are square
BLOCK = "base_model.model.model.layers.0.mlp"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def factors(role, rank=R, scale=2.0, shared=True, dtype=torch.float32, count=E):
    outer = 1 if shared else count
    a, b = ((count, WIDTH), (outer, H)) if role == "down" else ((outer, H), (count, WIDTH))
    return lora.Factors(torch.randn(a[0], rank, a[1], dtype=dtype), torch.randn(*b, rank, dtype=dtype), scale)


def layer(roles=("gate", "up", "down"), **options):
    return lora.LayerAdapter(options.get("count", E), **{role: factors(role, **options) for role in roles})


def adapter(*layers, **fields):
    return lora.Adapter(dict(enumerate(layers or [layer()])), **{"interleaved": False} | fields)


def uneven(dtype=torch.float32):
    """Return an adapter whose modules differ in rank, and have scales whose ratios are inexact in floating point."""
    sizes = {"gate": (2, 0.7), "up": (3, 1.1), "down": (5, 3.0)}
    first = lora.LayerAdapter(E, **{role: factors(role, *size, dtype=dtype) for role, size in sizes.items()})
    others = {f"{QUERY}.lora_A.weight": torch.randn(3, H), f"{QUERY}.lora_B.weight": torch.randn(H, 3)}
    scales = {QUERY.removeprefix("base_model.model."): 1 / 3}
    return adapter(first, layer(dtype=dtype), others=others, other_scales=scales)


def write(folder, tensors, **config):
    """Write an adapter folder. The names in `tensors` are relative to the block, and omit `.weight`."""
    folder.mkdir(exist_ok=True)
    named = {f"{BLOCK}.{name}.weight": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": R, "lora_alpha": R} | config))
    return folder


def read_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def update(each):
    return each.scale * each.b.double() @ each.a.double()


def assert_close(found, wanted):
    assert (found - wanted).norm() <= 1e-5 * wanted.norm()
    assert wanted.norm() > 0


def assert_same(found, wanted):
    assert found.layers.keys() == wanted.layers.keys()
    assert found.other_scales == wanted.other_scales
    torch.testing.assert_close(found.others, wanted.others, rtol=0, atol=0)
    for number, theirs in wanted.layers.items():
        ours = found.layers[number]
        assert (ours.num_logical_experts, ours.is_partial) == (theirs.num_logical_experts, theirs.is_partial)
        assert ours.projections.keys() == theirs.projections.keys()
        for one, other in zip(ours.projections.values(), theirs.projections.values(), strict=True):
            torch.testing.assert_close((one.a, one.b), (other.a, other.b), rtol=0, atol=0)
            assert one.scale == other.scale
