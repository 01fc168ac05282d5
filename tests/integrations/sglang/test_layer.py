"""SGLang's layer on one rank."""

import contextlib
import logging

import pytest
import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.quantization import CPU_QUANTIZATION_METHODS
from sglang.srt.plugins.hook_registry import HookRegistry

import moe_backends as mb
from moe_backends.integrations.sglang import register, report
from tests.integrations.sglang.engine import assert_matches, built, call, load, loaded, scheduler
from tests.support.engines import FORMATS, FP8, GPTQ, assert_close, checkpoint, compressed, config_of, inputs

TAKEN = [
    "dense", "fp8", "compressed-fp8", "compressed-fp8-channel", "compressed-int4", "gptq", "gptq-int8", "awq"
]  # fmt: skip


@pytest.fixture(autouse=True, scope="module")
def _scheduler(tmp_path_factory):
    with scheduler(tmp_path_factory.mktemp("ranks") / "store"):
        yield


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(report, "logged", set())
    caplog.set_level(logging.INFO, "sglang.moe_backends")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "sglang.moe_backends"]


@pytest.mark.parametrize("name", TAKEN)
def test_formats_and_updates_in_place(name):
    config = config_of(num_logical_experts=4, dtype=torch.bfloat16, quantization=FORMATS[name][2])
    stored, newer = checkpoint(config, name), checkpoint(config, name)
    layer = loaded(config, stored)
    assert_matches(layer, config, stored.weights)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]

    load(layer, {key: tensor for key, tensor in newer.tensors.items() if key.startswith("1.up_proj")})
    stored.weights["gate_up"][1, 128:] = newer.weights["gate_up"][1, 128:]
    assert_matches(layer, config, stored.weights)  # as after an update from tensors, which nothing follows

    layer.quant_method.restore_weights_before_loading(layer)
    load(layer, newer.tensors)
    layer.quant_method.process_weights_after_loading(layer)
    assert_matches(layer, config, newer.weights)
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_the_methods_that_sglang_chooses_on_a_cpu(name):
    config = config_of(num_logical_experts=4, dtype=torch.bfloat16, quantization="w4a16")
    stored, newer = checkpoint(config, name), checkpoint(config, name)
    layer = loaded(config, stored, quant_config=CPU_QUANTIZATION_METHODS[name].from_config(stored.quant_config))
    assert_matches(layer, config, stored.weights)
    load(layer, newer.tensors)
    assert_matches(layer, config, newer.weights)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu2"])
def test_activations(activation):
    config, is_gated = config_of(activation=activation), activation != "relu2"
    stored = checkpoint(config)
    if not is_gated:
        tensors = {key: tensor for key, tensor in stored.tensors.items() if "up_proj" not in key}
        stored = stored._replace(
            tensors=tensors, weights=stored.weights | {"gate_up": stored.weights["gate_up"][:, :128]}
        )
    assert_matches(loaded(config, stored, activation=activation, is_gated=is_gated), config, stored.weights)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (9, 3)])
def test_padding_routes_another_top_k_and_no_tokens(tokens, top_k):
    config = config_of()
    stored, (x, _) = checkpoint(config), inputs(config, tokens)
    routes = mb.LogicalRoutes(torch.randint(-1, 8, (tokens, top_k)), torch.rand(tokens, top_k))
    got = call(loaded(config, stored), x, routes.ids, routes.weights)
    assert got.shape == x.shape
    if tokens:
        assert_close(config, got, mb.reference.forward(config, stored.weights, x, routes=routes))


def assert_left(layer, log, reason):
    with contextlib.suppress(Exception):  # SGLang's own step follows, which for most formats needs a GPU
        layer.quant_method.process_weights_after_loading(layer)
    assert layer.moe_backends_experts is None
    (line,) = log()
    assert line.startswith("moe_backends leaves to SGLang layer 0")
    assert reason in line


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"entry": FP8 | {"weight_block_size": None}}, "128 x 128 block"),
        ({"entry": FP8 | {"weight_block_size": [64, 64]}}, "64 x 64"),
        ({"entry": GPTQ | {"desc_act": True}}, "activation ordering"),
        ({"entry": compressed(symmetric=False)}, "asymmetric"),
        ({"with_bias": True}, "it has biases"),
        ({"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "silu, gemm1_alpha=1.702, gemm1_clamp_limit=7.0"),
        ({"is_gated": False}, "silu, without a gate"),
        ({"no_combine": True, "inplace": False}, "sums its experts' outputs by itself"),
        ({"apply_router_weight_on_input": True}, "multiply the experts' input"),
    ],
)
def test_other_layers_are_left(options, reason, log):
    assert_left(built(config_of(dtype=torch.bfloat16), **options), log, reason)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"enable_deterministic_inference": True}, "deterministic"),
        ({"cpu_offload_gb": 1}, "offloaded"),
        ({"weight_cache_mode": "client"}, "weight cache"),
        ({"load_format": "remote_instance"}, "load format remote_instance"),
        ({"speculative_draft_load_format": "presharded"}, "load format presharded"),
    ],
)
def test_other_deployments_are_left(settings, reason, log):
    layer = built(config_of())
    with runtime_context.get_context().override_server_args(**settings):
        assert_left(layer, log, reason)


def test_a_sharded_state_is_processed_before_it_is_loaded_and_so_is_left(log):
    layer = built(config_of(dtype=torch.bfloat16), FP8)
    layer.w13_weight.data.view(torch.uint8).fill_(0xFF)  # uninitialized memory can hold FP8's NaN
    with runtime_context.get_context().override_server_args(load_format="sharded_state"):
        assert_left(layer, log, "load format sharded_state")


def test_an_activation_that_the_model_sets_afterwards_is_noticed(log):
    layer = built(config_of())
    layer.moe_runner_config.gemm1_clamp_limit = 3.0
    layer.quant_method.process_weights_after_loading(layer)
    assert "gemm1_clamp_limit=3.0" in log()[0]


def test_a_layer_that_is_left_runs_sglangs_code():
    config = config_of(router=mb.RouterConfig(renormalize=False))
    stored, layer = checkpoint(config), built(config, top_k=None)
    load(layer, stored.tensors)
    layer.quant_method.process_weights_after_loading(layer)
    assert not layer.moe_backends_verdict.taken
    assert_matches(layer, config, stored.weights)


@pytest.mark.parametrize(
    ("setting", "version", "lines"),
    [("0", "1.0.1", []), ("yes", "1.0.1", ["only 1 switches it on"]), ("1", "0.5.1", ["1.0 or 0.5.17, not 0.5.1"])],
)
def test_it_registers_nothing_if_it_is_off_or_does_not_know_the_release(setting, version, lines, log, monkeypatch):
    monkeypatch.setenv("MOE_BACKENDS_SGLANG", setting)
    monkeypatch.setattr(sglang, "__version__", version)
    monkeypatch.setattr(HookRegistry, "register", None)
    register()
    assert all(want in line for want, line in zip(lines, log(), strict=True))
