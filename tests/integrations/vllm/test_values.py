"""With the plugin on, vLLM's layer matches the reference."""

import dataclasses
import gc

import pytest
import torch
import torch.nn.functional as F
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as vllm_activations
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

import moe_backends as mb
from moe_backends.integrations.vllm.experts import BackendExperts
from tests.integrations.vllm.checkpoints import checkpoint
from tests.integrations.vllm.engine import Layer, Shared, assert_matches
from tests.support.engines import FORMATS, assert_close, config_of, inputs

pytestmark = pytest.mark.usefixtures("one_rank", "plugin")


def config_and_checkpoint(name, **changes):
    config = config_of(quantization=FORMATS[name][2], **changes)
    return config, checkpoint(config, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])  # the test of reloading has float32
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, dtype):
    config, stored = config_and_checkpoint(name, dtype=dtype, num_logical_experts=4)
    layer = Layer(config, stored)
    assert isinstance(layer.method.moe_kernel.fused_experts, BackendExperts)
    for tokens in (1, 19):
        assert_matches(layer, config, stored.weights, tokens)


@pytest.mark.parametrize("name", ["dense", "fp8", "compressed-int4", "compressed-w4a8", "gptq"])
def test_biases(name):
    config, stored = config_and_checkpoint(name, expert_bias=True)
    assert_matches(Layer(config, stored), config, stored.weights)


def test_gptq_biases_that_the_model_does_not_declare():
    config, stored = config_and_checkpoint("gptq", expert_bias=True)
    assert_matches(Layer(config, stored, has_bias=False), config, stored.weights)


@pytest.mark.parametrize("shared", [0, 64])
@pytest.mark.parametrize("scale_the_output", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "portable"], ids=["we-route", "vllm-routes"])
def test_the_routed_scale_and_the_shared_expert_are_applied_once(scale_the_output, shared, backend, monkeypatch):
    monkeypatch.setenv("MOE_BACKEND", backend)
    router = mb.RouterConfig("sigmoid", scale=2.5, num_groups=4, top_groups=2, selection_bias=True)
    config = config_of(router=router, shared_intermediate_size=shared)
    stored = checkpoint(config)
    weights = stored.weights | {"selection_bias": torch.randn(8) / 4}
    layer = Layer(
        config, stored, scoring_func="sigmoid", use_grouped_topk=True, num_expert_group=4, topk_group=2,
        e_score_correction_bias=weights["selection_bias"], routed_scaling_factor=2.5,
        apply_routed_scale_to_output=scale_the_output, shared_experts=Shared(weights) if shared else None,
    )  # fmt: skip
    assert_matches(layer, config, weights)


@pytest.mark.parametrize("name", ["dense", "fp8"])
def test_weight_on_input(name):
    config, stored = config_and_checkpoint(
        name, top_k=1, router=mb.RouterConfig(renormalize=False, weight_on_input=True)
    )
    assert_matches(Layer(config, stored, renormalize=False, apply_router_weight_on_input=True), config, stored.weights)


@pytest.mark.parametrize("routes_per_token", [1, 2, 3])
def test_a_custom_router_that_skips_and_repeats(routes_per_token):
    config, stored = config_and_checkpoint("dense")
    ids, weights = torch.randint(-1, 8, (40, routes_per_token), dtype=torch.int32), torch.rand(40, routes_per_token)
    layer = Layer(config, stored, custom_routing_function=lambda *_, **__: (weights, ids))
    x, logits = inputs(config, 40)
    want = mb.reference.forward(config, stored.weights, x, routes=mb.LogicalRoutes(ids, weights))
    assert_close(config, layer(x, logits), want)


@pytest.mark.parametrize(
    ("options", "module", "arguments"),
    [
        ({"activation": "gelu"}, "GeluAndMul", ()),
        ({"activation": "gelu_tanh"}, "GeluAndMul", ("tanh",)),
        ({"activation": "silu", "swiglu_limit": 3.0}, "SiluAndMulWithClamp", (3.0,)),
        ({"activation": "swigluoai"}, "SwigluOAIAndMul", ()),
        ({"activation": "swiglustep"}, "SwigluStepAndMul", ()),
        ({"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0}, "SiluAndMulWithClamp", (3.0,)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
            "SiluAndMulWithClamp",
            (3.0, 1.5, 1.0),
        ),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, "ReLUSquaredActivation", ()),
    ],
)
def test_activations_match_vllms_definitions(options, module, arguments, monkeypatch):
    config, stored = config_and_checkpoint("dense", top_k=1)
    gate_up, down = stored.weights["gate_up"], stored.weights["down"]
    with monkeypatch.context() as patch:
        if not MoEActivation(options["activation"]).is_gated:
            patch.setattr(current_platform, "is_xpu", lambda: True)  # on a CPU vLLM refuses such a config outright
            patch.setattr(unquantized, "_get_priority_backends", lambda moe: [])
            stored = stored._replace(tensors={key: w for key, w in stored.tensors.items() if "gate" not in key})
            gate_up = gate_up[:, 128:]
        layer = Layer(config, **options)
    layer.load(stored)
    layer.process()
    x, logits = inputs(config)
    x, chosen = 6 * x, logits.argmax(1)  # large enough to be clamped
    with set_current_vllm_config(layer.engine):
        activated = getattr(vllm_activations, module)(*arguments).forward_native(
            (gate_up[chosen] @ x[..., None])[..., 0]
        )
    assert_close(config, layer(x, logits), (down[chosen] @ activated[..., None])[..., 0])


def test_no_tokens():
    config, stored = config_and_checkpoint("dense")
    assert Layer(config, stored)(*inputs(config, 0)).shape == (0, 256)


def test_tokens_of_another_dtype_are_refused():
    config, stored = config_and_checkpoint("dense")
    with pytest.raises(ValueError, match="were built for"):
        Layer(config, stored)(*inputs(dataclasses.replace(config, dtype=torch.bfloat16)))


def live_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({s.data_ptr(): s.nbytes() for s in (tensor.untyped_storage() for tensor in tensors)}.values())


@pytest.mark.parametrize("name", ["dense", "fp8", "compressed-int4"])
def test_weights_stay_where_vllm_loaded_them(name):
    config, stored = config_and_checkpoint(name)
    layer = Layer(config, quant_config=stored.quant_config)
    layer.load(stored)
    layer.process()
    for parameter in layer.experts.parameters():
        parameter.data.view(torch.uint8).zero_()
    assert not layer(*inputs(config)).any()


@pytest.mark.parametrize("name", ["fp8", "awq"])
def test_there_is_one_copy_of_the_weights(name):
    config, stored = config_and_checkpoint(name)
    layer = Layer(config, quant_config=stored.quant_config)
    layer.load(stored)
    before = live_bytes()
    layer.process()
    layer(*inputs(config))
    assert live_bytes() - before < 0.02 * sum(tensor.nbytes for tensor in stored.tensors.values())


def test_fp8_keeps_no_negative_zero_and_refuses_nan():
    config, stored = config_and_checkpoint("fp8")
    assert not (Layer(config, stored).experts.w13_weight.view(torch.uint8) == 0x80).any()
    stored.tensors["5.down_proj.weight"].view(torch.uint8)[3, 4] = 0xFF
    with pytest.raises(ValueError, match=r"layers\.0\.experts\.w2_weight holds NaN"):
        Layer(config, stored)


def test_a_reshaped_parameter_is_refused():
    config, _ = config_and_checkpoint("dense")
    layer = Layer(config)
    layer.experts.w2_weight.data = layer.experts.w2_weight.data.mT
    with pytest.raises(ValueError, match="expects down to be"):
        layer.process()


@pytest.mark.parametrize("name", ["awq", "fp8-tensor", "compressed-nvfp4"])
def test_loading_straight_into_repacked_weights_is_refused(name):
    config, stored = config_and_checkpoint(name)
    with pytest.raises(RuntimeError, match="use vLLM's layerwise reloading"):
        Layer(config, stored).load(stored)


def test_shared_experts_that_are_fused_into_the_routed_ones(monkeypatch):
    """vLLM's routers for GPUs append them to each token's routes. That of the CPU does not, so this one stands in."""
    monkeypatch.setattr(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer", lambda self: None)  # needs a GPU
    config = config_of(shared_intermediate_size=128)
    stored = checkpoint(config_of(num_logical_experts=9))
    weights = stored.weights | {f"shared_{name}": tensor[8] for name, tensor in stored.weights.items()}

    def route(gating_output, **_):
        routes = mb.reference.route(config, gating_output)
        return F.pad(routes.weights, (0, 1), value=1), F.pad(routes.ids, (0, 1), value=8)

    layer = Layer(config, stored, n_shared_experts=1, fuse_shared_experts=True, custom_routing_function=route)
    assert layer.method.moe_kernel.fused_experts.runner.spec.top_k == 3
    assert_matches(layer, config, weights)


@pytest.mark.parametrize("name", FORMATS)
def test_vllms_reloading_writes_in_place(name):
    config, stored = config_and_checkpoint(name, num_logical_experts=3)
    layer = Layer(config, quant_config=stored.quant_config)
    reload.record_metadata_for_reloading(layer.moe)
    layer.load(stored)
    layer.process()
    layer.process()  # which must change nothing
    assert_matches(layer, config, stored.weights)
    addresses = {key: tensor.data_ptr() for key, tensor in layer.moe.named_parameters()}

    for newer in (stored, checkpoint(config, name)):
        with set_current_vllm_config(layer.engine):
            reload.initialize_layerwise_reload(layer.moe)
            # vLLM counts gate's and up's input scale twice, and would end the reload early if scales came last.
            layer.load(newer._replace(tensors=dict(sorted(newer.tensors.items(), key=lambda item: item[1].numel()))))
            reload.finalize_layerwise_reload(layer.moe, None)
    assert addresses == {key: tensor.data_ptr() for key, tensor in layer.moe.named_parameters()}
    assert_matches(layer, config, newer.weights)
