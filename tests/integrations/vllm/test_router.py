"""Where a backend can route, vLLM's layer leaves the routing to it."""

from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.config import ParallelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router, fused_topk_router, grouped_topk_router
from vllm.utils.torch_utils import set_default_torch_dtype

import moe_backends as mb
from moe_backends.runtime import warmup
from moe_backends.runtime.runner import Runner
from tests.integrations.vllm.checkpoints import checkpoint
from tests.integrations.vllm.engine import Layer, Shared, process_groups
from tests.support.engines import assert_close, config_of, inputs, on_two_ranks

pytestmark = pytest.mark.usefixtures("plugin")

GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


@pytest.fixture
def own_rank(tmp_path):
    """Unlike `one_rank`, it ends with the test, so that the test of two ranks can fork at any time."""
    with process_groups(tmp_path / "store"):
        yield


def spy_on(name):
    return mock.patch.object(Runner, name, autospec=True, side_effect=getattr(Runner, name))


def fused_calls(layer, config, weights, tokens=19, **context):
    x, logits = inputs(config, tokens)
    with spy_on("route_and_run") as fused:
        got = layer(x, logits, **context)
    assert_close(config, got, mb.reference.forward(config, weights, x, router_logits=logits))
    return fused.call_count


def run_rank(rank, store):
    torch.set_num_threads(1)
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with process_groups(store, rank, **parallel):
        config = config_of(num_logical_experts=7)
        stored = checkpoint(config)
        layer = Layer(config, stored, VllmConfig(parallel_config=ParallelConfig(**parallel)))
        assert fused_calls(layer, config, stored.weights) == 1


def test_two_ranks_each_run_their_own_experts(tmp_path):
    on_two_ranks(run_rank, tmp_path / "store")


@pytest.mark.parametrize("is_gpus_router", [False, True])
@pytest.mark.parametrize("scales_the_output", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.usefixtures("own_rank")
def test_the_routed_scale_and_the_shared_expert_are_applied_once(has_bias, scales_the_output, is_gpus_router):
    rule = mb.RouterConfig("sigmoid", True, 2.5, 4, 2, has_bias, group_score="top2" if has_bias else "max")
    config = config_of(router=rule, shared_intermediate_size=64)
    stored, bias = checkpoint(config), torch.randn(8) / 4 if has_bias else None
    weights = stored.weights | {"selection_bias": bias}
    options = {"scoring_func": "sigmoid", "e_score_correction_bias": bias, "routed_scaling_factor": 2.5}
    if is_gpus_router:
        own = options | {"routed_scaling_factor": 1.0 if scales_the_output else 2.5}
        options["router"] = grouped_topk_router.GroupedTopKRouter(2, 8, 4, 2, **own)
    options |= {"apply_routed_scale_to_output": scales_the_output, "shared_experts": Shared(weights)}
    layer = Layer(config, stored, **GROUPED, **options)
    assert fused_calls(layer, config, weights) == 1
    if has_bias:  # as when weights are reloaded
        bias.normal_()
        assert fused_calls(layer, config, weights) == 1


def top_k_kernel(weights, ids, _, logits, renormalize, bias=None, is_padding=None):
    """Stands in for vLLM's CUDA kernel."""
    config = config_of(router=mb.RouterConfig(renormalize=renormalize, selection_bias=bias is not None))
    routes = mb.reference.route(config, logits, bias)
    weights.copy_(routes.weights)
    ids.copy_(routes.ids)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.usefixtures("own_rank")
def test_vllm_routes_padded_batches_and_those_that_it_records(has_bias, monkeypatch):
    monkeypatch.setattr(fused_topk_router.ops, "topk_softmax", top_k_kernel)
    config = config_of(router=mb.RouterConfig(renormalize=False, selection_bias=has_bias))
    stored, router = checkpoint(config), fused_topk_router.FusedTopKRouter(2, 8, renormalize=False)
    if has_bias:
        bias = stored.weights["selection_bias"] = torch.randn(8) / 8
        router = fused_topk_bias_router.FusedTopKBiasRouter(2, 8, bias, False, scoring_func="softmax")
    layer, padding = Layer(config, stored, router=router), torch.zeros(19, dtype=torch.bool)
    assert envs.VLLM_MOE_SKIP_PADDING
    assert [fused_calls(layer, config, stored.weights, n, is_padding=padding) for n in (1, 2, 3)] == [1, 1, 0]
    assert fused_calls(layer, config, stored.weights) == 1
    router.set_capture_fn((recorded := []).append)
    assert fused_calls(layer, config, stored.weights) == 0
    assert len(recorded) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"routed_scaling_factor": 2.0}, "other routes than its settings describe"),  # the CPU's router ignores it
        ({"custom_routing_function": lambda gating_output, **_: softmax_top_k(gating_output)}, "function of its own"),
    ],
)
@pytest.mark.usefixtures("own_rank")
def test_a_router_that_we_cannot_restate_is_left(options, reason, log):
    config = config_of()
    stored = checkpoint(config)
    assert fused_calls(Layer(config, stored, **options), config, stored.weights) == 0
    assert log[-1].startswith("WARNING moe_backends leaves to vLLM the router of layers.0.experts")
    assert reason in log[-1]


@pytest.mark.usefixtures("own_rank")
def test_a_router_that_weights_the_input_is_left_for_that_reason(log):
    config = config_of(top_k=1, router=mb.RouterConfig(renormalize=False, weight_on_input=True))
    stored = checkpoint(config)
    layer = Layer(config, stored, renormalize=False, apply_router_weight_on_input=True)
    assert fused_calls(layer, config, stored.weights) == 0
    assert log[-1].endswith(": its routing weights multiply the experts' input")


@pytest.mark.usefixtures("own_rank")
def test_the_trial_has_no_ties_although_vllm_loads_with_a_16_bit_default_dtype():
    config = config_of(num_logical_experts=64, top_k=8, intermediate_size=32, dtype=torch.bfloat16)
    stored = checkpoint(config)
    with set_default_torch_dtype(config.dtype), spy_on("route") as route:
        assert Layer(config, stored).method.fused is not None
    assert all(len(row.unique()) == 64 for row in route.call_args.args[1])


@pytest.mark.usefixtures("own_rank")
def test_loading_tries_every_batch_size_both_ways(monkeypatch):
    monkeypatch.setattr(warmup, "_compiles_by_size", lambda runner: True)  # as on a GPU
    monkeypatch.setattr(warmup, "_WARMED", {})
    config, engine = config_of(), VllmConfig()
    engine.scheduler_config.max_num_batched_tokens = 5
    with spy_on("run") as unfused, spy_on("route_and_run") as fused:
        Layer(config, checkpoint(config), engine)
    for spy in (unfused, fused):
        assert {len(call.args[2].x) for call in spy.call_args_list} == {1, 2, 3, 4, 5}


def softmax_top_k(logits):
    top = logits.topk(2)
    return top.values.softmax(1), top.indices
