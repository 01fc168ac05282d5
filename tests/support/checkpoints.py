"""Writing small checkpoints, and comparing a loaded layer with the weights that the format's library decodes."""

import json
import warnings

import safetensors.torch
import torch
import transformers

import moe_backends as mb
from moe_backends import reference
from moe_backends.checkpoints.reader import LayerReader
from moe_backends.layer.experts import GroupedExperts
from moe_backends.parallel.sharding import shard_for
from moe_backends.runtime.runner import runner_for
from tests.support.cases import assert_close

BLOCK = "model.layers.0.mlp"
ATTENTION = "model.layers.0.self_attn.q_proj"
EXPERTS = 4
MODULES = [f"{BLOCK}.experts.{e}.{part}_proj" for e in range(EXPERTS) for part in ("gate", "up", "down")]


def qwen3_config(hidden=256, width=384, **options):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "intermediate_size": 64, "vocab_size": 64}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "num_hidden_layers": 1, "head_dim": 64}
    return transformers.Qwen3MoeConfig(**sizes | options, num_attention_heads=2, num_key_value_heads=2)


def dense_tensors(hidden=256, width=384):
    """Return one block's tensors. The matrices differ in magnitude, so that using a neighbour's scale is caught."""
    tensors = {f"{BLOCK}.gate.weight": torch.randn(EXPERTS, hidden) / 16}
    for index, module in enumerate(MODULES):
        shape = (hidden, width) if "down" in module else (width, hidden)
        tensors[f"{module}.weight"] = torch.randn(shape) * (1 + index % 5) / 48
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def write(folder, tensors, quantization_config=None, base="model", **sizes):
    content = qwen3_config(**sizes).to_dict() | {"dtype": "bfloat16", "quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(content))
    safetensors.torch.save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / f"{base}.safetensors")
    return folder


def format_name(config):
    return config.quantizations[0] and config.quantizations[0].name


def check_layer(folder, decoded, name, limit=1e-6):
    """Load the layer and compare it with `decoded`, which has each of `MODULES` as its library dequantizes it."""
    layer = mb.MoELayer.from_pretrained(folder, device="cpu", dtype=torch.float32)
    assert format_name(layer.config) == format_name(mb.MoEConfig.from_pretrained(folder)) == name
    weights = layer.read_weights()
    for expert in range(EXPERTS):
        parts = zip(
            ("gate", "up", "down"), (*weights["gate_up"][expert].chunk(2), weights["down"][expert]), strict=True
        )
        for part, got in parts:
            assert_close(got, decoded[f"{BLOCK}.experts.{expert}.{part}_proj"], limit)
    x = torch.randn(9, layer.config.hidden_size)
    assert_close(layer(x), reference.forward(layer.config, weights, x), reference.tolerance(layer.config))
    check_shards(folder, layer)
    return layer


def check_model(folder, decoded, limit):
    """Check that `load_model` dequantizes `ATTENTION` to its value in `decoded`, and keeps the experts quantized."""
    model = mb.load_model(folder, "cpu", dtype=torch.float32)
    assert_close(model.get_submodule(ATTENTION).weight, decoded[ATTENTION], limit)
    layer = mb.MoELayer.from_pretrained(folder, device="cpu", dtype=torch.float32)
    torch.testing.assert_close(model.get_submodule(BLOCK).layer.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert model(torch.arange(9)[None]).logits.isfinite().all()
    return model


def check_reopening(model, folder):
    """Check that a loaded model generates, and that it gives the same logits once it is saved and opened again."""
    prompt = torch.arange(1, 6)[None]
    tokens = model.generate(prompt, max_new_tokens=2, min_new_tokens=2, do_sample=False, pad_token_id=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only moe_backends will open|transformers has no rule")
        model.save_pretrained(folder)
    reopened = mb.load_model(folder, "cpu")
    assert [entry.format for entry in reopened.moe_report.entries] == [e.format for e in model.moe_report.entries]
    with torch.no_grad():
        logits = model(tokens).logits
        assert logits.isfinite().all()
        assert torch.equal(reopened(tokens).logits, logits)


def check_shards(folder, layer, **overrides):
    """Check that each tensor-parallel rank reads its shard of the full weights. Three ranks give uneven shards."""
    reader = LayerReader.open(folder, 0, {"dtype": layer.config.dtype, **overrides})
    spec, last = layer.experts.runner.spec, layer.config.num_logical_experts - 1
    for ways in (2, 3):
        for shard in filter(None, (shard_for(spec, ways, index, True) for index in range(ways))):
            experts = GroupedExperts(runner_for(layer.backend, shard.of(spec), None, layer.device), shard)
            experts.load(reader.expert(last, shard), [0])
            for name, whole in layer.experts.weights.items():
                assert torch.equal(experts.weights[name][0], shard.take(spec, name, whole[last])), (name, shard)


def sketch(weight):
    """Return the product of a matrix with two fixed vectors. It depends on every value, and is small to store."""
    return weight.detach().float() @ torch.arange(2 * weight.shape[1]).square().double().sin().float().view(-1, 2)
