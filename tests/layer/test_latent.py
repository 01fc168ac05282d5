"""Routed experts at a latent width, and Kimi-K3's activation. tests/parallel has them on several ranks."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import moe_backends as mb
from moe_backends import reference
from moe_backends.layer.parts import keyword_for
from moe_backends.testing.adapters import _updates, random_adapter
from moe_backends.testing.weights import random_tensors
from tests.support.cases import EVERY_OPTION, Target, assert_close
from tests.support.checkpoints import check_reopening
from tests.support.models import logits, small_model

CONFIG = dataclasses.replace(EVERY_OPTION, latent_size=16, latent_norm_eps=1e-3)
CPU = Target("portable", torch.device("cpu"))


def test_the_output_is_the_references(target):
    layer, weights, x = target.check(CONFIG, 3)
    if target.device.type != "cpu":
        layer.warm_up(1)
    assert_close(layer(x[:1]), reference.forward(CONFIG, weights, x[:1]))
    assert layer(x[:0]).shape == (0, 40)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16, "latent_norm_eps": None}, {"quantization": "w4a16"}])
def test_other_dtypes_and_formats(options):
    CPU.check(dataclasses.replace(CONFIG, **options), 9)


def test_the_gradients_are_the_references():
    layer, weights = CPU.layer(dataclasses.replace(CONFIG, num_redundant_experts=0))
    x, grad = torch.randn(7, 40, requires_grad=True), torch.randn(7, 40)
    parameters = dict(layer.requires_grad_().named_parameters())
    leaves = [weights[keyword_for(key)].requires_grad_() for key in parameters]
    wanted = torch.autograd.grad(reference.forward(layer.config, weights, x), [x, *leaves], grad.double())
    for got, want in zip(torch.autograd.grad(layer(x), [x, *parameters.values()], grad), wanted, strict=True):
        assert_close(got.view(want.shape), want, 2e-5)


def test_it_takes_what_other_layers_take():
    layer, weights = CPU.layer(CONFIG)
    x, mask = torch.randn(2, 3, 40), torch.tensor([[True, False, True]] * 2)
    want = layer(x)
    assert_close(layer(x.masked_fill(~mask[..., None], torch.nan), token_mask=mask), want * mask[..., None])
    assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), want)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), want)
    adapter = random_adapter(narrow := dataclasses.replace(EVERY_OPTION, hidden_size=16), 2)
    ids = torch.full((3,), layer.add_adapter(adapter))
    adapted = reference.forward(CONFIG, weights, x[0], updates=_updates(narrow, adapter))
    assert_close(layer(x[0], adapter_ids=ids), adapted)

    other = mb.MoELayer(CONFIG, "cpu")
    other.load_weights(**{name: tensor for name, tensor in weights.items() if name != "latent_norm"})
    with pytest.raises(RuntimeError, match="latent_norm not loaded"):
        other(x)
    other.load_state_dict(layer.state_dict())
    assert_close(other(x), want)
    assert other.half()(x.half()).dtype == other.latent.latent_in.dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent_size": 0}, "latent_size must be"),
        ({"latent_norm_eps": 1e-5}, "set latent_size"),
        ({"latent_size": 4, "num_zero_experts": 1}, "num_zero_experts needs latent_size=None"),
    ],
)
def test_a_config_that_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mb.MoEConfig(8, 8, 4, 2, **options)


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_nemotron(tmp_path, quantization):
    stock, x = small_model("nemotron_h", moe_latent_size=16), torch.randn(1, 9, 32)
    stock.save_pretrained(tmp_path / "dense")
    model, limit = mb.load_model(tmp_path / "dense", "cpu", quantization=quantization), 2e-2 if quantization else 1e-5
    assert_close(logits(model), logits(stock), limit)
    check_reopening(model, tmp_path / "saved")
    layer = mb.MoELayer.from_pretrained(tmp_path / "saved", 1, "cpu")
    assert (layer.config.latent_size, layer.config.quantizations[0] is None) == (16, quantization is None)
    assert_close(layer(x), stock.model.layers[1].mixer(x), limit)
    with pytest.raises(ValueError, match=r"fc1_latent_proj\.weight has shape"):
        mb.MoELayer.from_pretrained(tmp_path / "dense", 1, "cpu", latent_size=24)


def test_kimi_k3(tmp_path):
    text = {
        "model_type": "kimi_linear", "dtype": "float32", "hidden_size": 40, "routed_expert_hidden_size": 16,
        "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 2,
        "hidden_act": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.75,
        "latent_moe_use_norm": True, "rms_norm_eps": 0.01, "routed_scaling_factor": 1.0, "topk_method": "noaux_tc",
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))
    weights, x = random_tensors(mb.MoEConfig.from_pretrained(tmp_path), torch.device("cpu")), torch.randn(6, 40)
    experts = {f"experts.{e}": (*weights["gate_up"][e].chunk(2), weights["down"][e]) for e in range(4)}
    experts["shared_experts"] = (*weights["shared_gate_up"].chunk(2), weights["shared_down"])
    modules = {"gate": "router", "routed_expert_norm": "latent_norm"}
    modules |= {"routed_expert_down_proj": "latent_in", "routed_expert_up_proj": "latent_out"}
    tensors = {f"{module}.weight": weights[name] for module, name in modules.items()}
    tensors["gate.e_score_correction_bias"] = weights["selection_bias"]
    for module, matrices in experts.items():
        tensors |= {f"{module}.w{number}.weight": each for number, each in zip((1, 3, 2), matrices, strict=True)}
    named = {f"language_model.model.layers.1.block_sparse_moe.{name}": t.clone() for name, t in tensors.items()}
    safetensors.torch.save_file(named, tmp_path / "model.safetensors")

    def expert(rows, gate, up, down):
        gate, up = rows @ gate.T, rows @ up.T
        return (0.5 * torch.tanh(gate / 0.5) * torch.sigmoid(gate) * 0.75 * torch.tanh(up / 0.75)) @ down.T

    layer = mb.MoELayer.from_pretrained(tmp_path, 1, "cpu", backend="portable")
    routes = layer.route(layer.router_logits(x))
    outputs = torch.stack([expert(x @ weights["latent_in"].T, *experts[f"experts.{e}"]) for e in range(4)], 1)
    routed = (outputs.take_along_dim(routes.ids[..., None], 1) * routes.weights[..., None]).sum(1)
    routed = F.rms_norm(routed, (16,), weights["latent_norm"], 0.01) @ weights["latent_out"].T
    assert_close(layer(x), routed + expert(x, *experts["shared_experts"]))


def test_a_backend_computes_situ_or_refuses_it(target):
    config = mb.MoEConfig(32, 16, 4, 2, activation=mb.Activation("situ", 0.5, 1.3), dtype=torch.float32)
    plain = mb.MoELayer(dataclasses.replace(config, activation="silu"), target.device, target.backend)
    if "activation=situ" in plain.backend.probe(target.device).features:
        target.check(config, 5)
    else:
        with pytest.raises(mb.BackendError, match="activation=situ"):
            target.layer(config)
