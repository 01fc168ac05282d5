"""Two real gloo ranks, where scaling or reducing twice would show."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from sglang.srt.eplb.expert_location_updater import update_expert_weights_single_layer
from sglang.srt.models import deepseek_v2

import moe_backends as mb
from moe_backends.integrations.sglang import support
from tests.integrations.sglang.engine import assert_matches, call, load, loaded, scheduler
from tests.support.engines import FORMATS, assert_close, checkpoint, config_of, inputs, on_two_ranks

SCALE = 2.5


def check_deepseeks_block(is_cuda):
    """On a CPU the model applies the routed scale. With `is_cuda` it leaves that to the experts, as on a GPU."""
    deepseek_v2._is_cuda, support.experts_apply_routed_scale = is_cuda, lambda: is_cuda
    router = mb.RouterConfig("sigmoid", scale=SCALE, num_groups=4, top_groups=2, selection_bias=True)
    config = config_of(router=router, shared_intermediate_size=128)
    stored, shared = checkpoint(config), checkpoint(config_of(num_logical_experts=1, top_k=1))
    weights = stored.weights | {f"shared_{name}": tensor[0] for name, tensor in shared.weights.items()}
    weights |= {"router": torch.randn(8, 256) / 16, "selection_bias": torch.randn(8) / 4}
    block = deepseek_v2.DeepseekV2MoE(
        transformers.DeepseekV3Config(
            hidden_size=256, moe_intermediate_size=128, n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1,
            n_group=4, topk_group=2, routed_scaling_factor=SCALE, scoring_func="sigmoid", topk_method="noaux_tc",
            architectures=["DeepseekV3ForCausalLM"],
        ),
        layer_id=0,
    )  # fmt: skip
    block.gate.weight.copy_(weights["router"])
    block.gate.e_score_correction_bias.copy_(weights["selection_bias"])
    gate_up, down = block.shared_experts.gate_up_proj.weight, block.shared_experts.down_proj.weight
    for part, half in enumerate(weights["shared_gate_up"].chunk(2)):
        gate_up.weight_loader(gate_up, half, part)
    down.weight_loader(down, weights["shared_down"])
    load(block.experts, stored.tensors)
    block.experts.quant_method.process_weights_after_loading(block.experts)
    assert block.experts.moe_backends_verdict.taken
    x, _ = inputs(config)
    assert_close(config, block(x.clone()), mb.reference.forward(config, weights, x))


def check_fused_shared_expert(ranks_with_a_copy):
    """SGLang's router gives it the weight that undoes the routed scale and the sum over the ranks that hold it."""
    support.experts_apply_routed_scale = lambda: True
    config = config_of(router=mb.RouterConfig(scale=SCALE), shared_intermediate_size=128)
    stored, (x, logits) = checkpoint(config_of(num_logical_experts=9)), inputs(config)
    weights = stored.weights | {f"shared_{name}": tensor[8] for name, tensor in stored.weights.items()}
    layer = loaded(config, stored, range(9), top_k=3, num_fused_shared_experts=1, routed_scaling_factor=SCALE)
    routes = mb.reference.route(config, logits)
    unscaled = F.pad(routes.weights, (0, 1), value=1 / ranks_with_a_copy) / SCALE
    got = call(layer, x, F.pad(routes.ids, (0, 1), value=8), unscaled)
    assert_close(config, got, mb.reference.forward(config, weights, x, routes=routes))


def check_rebalance(name):
    """There are 6 logical experts, 8 physical ones and 4 local ones."""
    old, new = [0, 1, 2, 3, 4, 5, 0, 1], [5, 4, 3, 2, 1, 5, 0, 5]
    config = config_of(num_logical_experts=6, dtype=torch.bfloat16, quantization=FORMATS[name][2])
    stored = checkpoint(config, name)
    layer = loaded(config, stored, old)
    assert_matches(layer, config, stored.weights, lambda ids: torch.tensor([6, 1, 2, 3, 4, 5])[ids])
    tensors = [parameter.data for parameter in layer.parameters()]
    buffers = [torch.empty_like(tensor) for tensor in tensors]
    update_expert_weights_single_layer(tensors, buffers, old, new, 4, 2, dist.get_rank(), 2)
    assert_matches(layer, config, stored.weights, lambda ids: torch.tensor([6, 4, 3, 2, 1, 7])[ids])


@torch.no_grad()
def run_rank(rank, store, ep_size):
    torch.set_num_threads(1)
    with scheduler(store, rank, tp_size=2, ep_size=ep_size):
        for name in ("fp8", "compressed-int4", "gptq", "awq"):
            sizes = {"num_logical_experts": 4, "intermediate_size": 256}
            config = config_of(**sizes, dtype=torch.bfloat16, quantization=FORMATS[name][2])
            layer, newer = loaded(config, checkpoint(config, name)), checkpoint(config, name)
            load(layer, newer.tensors)
            assert_matches(layer, config, newer.weights)
        for is_cuda in (False, True):
            check_deepseeks_block(is_cuda)
        check_fused_shared_expert(ep_size)
        for name in ("dense", "awq") if ep_size == 2 else ():
            check_rebalance(name)


@pytest.mark.parametrize("ep_size", [1, 2], ids=["tensor-parallel", "expert-parallel"])
def test_two_ranks_match_the_reference(ep_size, tmp_path):
    on_two_ranks(run_rank, tmp_path / "store", ep_size)
