"""Compares `BackendExperts` with vLLM's `fused_experts` on the same weights. Needs vLLM's kernels, not its engine."""

import functools
import os
import sys
from typing import NamedTuple
from unittest.mock import MagicMock

import pytest
import torch

import moe_backends as mb
from moe_backends.quantization.packing import dequantize
from moe_backends.quantization.quantizer import quantize

os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # block FP8 checkpoints have float32 scales
if torch.cuda.is_available():  # vLLM's MoE imports its attention kernels, which a partial install may lack
    for _name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules.setdefault(_name, MagicMock())

from vllm.model_executor.layers.fused_moe import config as vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.v1.worker.workspace import init_workspace_manager

from moe_backends.integrations.engine import EngineLayer, StoredFormat, runner_for_layer
from moe_backends.integrations.vllm.experts import BackendExperts

pytestmark = pytest.mark.gpu

DEVICE, BACKEND = torch.device("cuda", 0), "cuda"
HIDDEN, INNER, EXPERTS, TOP_K = 1024, 512, 16, 4
FORMATS = [None, "fp8-block", "w4a16"]


class Case(NamedTuple):
    config: mb.MoEConfig
    dequantized: dict  # the local experts' weights, for the reference
    experts: BackendExperts
    w1: torch.Tensor
    w2: torch.Tensor
    expert_map: torch.Tensor | None
    quant_config: object  # for vLLM's own kernel

    def ours(self, x, weights, ids):
        output = torch.empty_like(x)
        self.experts.apply(
            output, x, self.w1, self.w2, weights, ids, MoEActivation.SILU, EXPERTS, self.expert_map,
            None, None, None, None, None, False,
        )  # fmt: skip
        return output

    def theirs(self, x, weights, ids):
        options = {"expert_map": self.expert_map, "quant_config": self.quant_config}
        return fused_experts(x, self.w1, self.w2, weights, ids, global_num_experts=EXPERTS, **options)

    def check(self, got, x, weights, ids):
        """Each side may differ from the reference by the tolerance, so the two may differ by twice that."""
        local = ids if self.expert_map is None else self.expert_map[ids]
        want = mb.reference.forward(self.config, self.dequantized, x, routes=mb.LogicalRoutes(local, weights))
        error, tolerance = mb.reference.relative_error(got, want), mb.reference.tolerance(self.config)
        assert error < tolerance
        distance = mb.reference.relative_error(got, self.theirs(x, weights, ids))
        print(f"{len(x)} tokens: {error:.1e} from the reference, {distance:.1e} from vLLM")
        assert distance < 2 * tolerance


@functools.cache
def case_of(name, mapped):
    local, dtype = EXPERTS // 2 if mapped else EXPERTS, torch.bfloat16
    moe = vllm_config.FusedMoEConfig(
        num_experts=EXPERTS, experts_per_token=TOP_K, hidden_dim=HIDDEN, intermediate_size=INNER,
        num_local_experts=local, num_logical_experts=EXPERTS, activation=MoEActivation.SILU, device=DEVICE,
        routing_method=vllm_config.RoutingMethodType.Renormalize, in_dtype=dtype,
        moe_parallel_config=vllm_config.FusedMoEParallelConfig.make_no_parallel(),
    )  # fmt: skip
    quantization = mb.Quantization.of(name)
    described = EngineLayer(
        HIDDEN, INNER, local, EXPERTS, TOP_K, dtype, dtype, mb.Activation("silu"), False, False, DEVICE
    )
    runner = runner_for_layer(described, StoredFormat(quantization, {}))
    assert runner.backend.name == BACKEND

    tensors, dequantized = {}, {}
    for key, matrix in runner.spec.matrices.items():
        dense = torch.randn(local, matrix.parts * matrix.width, matrix.depth, device=DEVICE) / matrix.depth**0.5
        tensors[key] = dequantized[key] = dense.to(dtype)
        if quantization:
            experts = [quantize(quantization, matrix, expert) for expert in dense]
            packed = {suffix: torch.stack([expert[suffix] for expert in experts]) for suffix in experts[0]}
            tensors |= {key + suffix: tensor for suffix, tensor in packed.items()}
            dequantized[key] = dequantize(quantization, matrix, packed)

    expert_map = None
    if mapped:  # the odd experts, backwards
        expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32, device=DEVICE)
        expert_map[1::2] = torch.arange(local).flip(0)
    experts, matrices = BackendExperts(moe, runner, lambda: tensors), [tensors["gate_up"], tensors["down"]]
    theirs, scales = (
        experts.quant_config,
        {"w1_scale": tensors.get("gate_up_scale"), "w2_scale": tensors.get("down_scale")},
    )
    if name == "fp8-block":
        matrices = [matrix.view(torch.float8_e4m3fn) for matrix in matrices]
        theirs = vllm_config.fp8_w8a8_moe_quant_config(**scales, block_shape=[128, 128])
    elif name == "w4a16":
        theirs = vllm_config.int4_w4a16_moe_quant_config(**scales, block_shape=[0, 128])
    config = mb.MoEConfig(
        hidden_size=HIDDEN, intermediate_size=INNER, num_logical_experts=local, top_k=TOP_K, quantization=name
    )
    return Case(config, dequantized, experts, *matrices, expert_map, theirs)


def routed_batch(tokens):
    """Return x, weights and ids. The first token is always routed to an odd expert, so no output is all zeros."""
    logits = torch.randn(tokens, EXPERTS, device=DEVICE)
    logits[0, 1] = 3
    weights, ids = logits.softmax(1).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device=DEVICE).bfloat16(), weights, ids.int()


@pytest.mark.parametrize("tokens", [1, 16, 600])
@pytest.mark.parametrize("mapped", [False, True], ids=["all-experts", "expert-map"])
@pytest.mark.parametrize("name", FORMATS)
def test_against_fused_experts(name, mapped, tokens):
    case, call = case_of(name, mapped), routed_batch(tokens)
    case.check(case.ours(*call), *call)


@pytest.mark.parametrize("name", FORMATS)
def test_vllms_modular_kernel_in_a_cuda_graph(name):
    case, static = case_of(name, True), routed_batch(16)
    init_workspace_manager(DEVICE)
    experts = case.experts
    prepare_finalize = maybe_make_prepare_finalize(experts.moe_config, experts.quant_config, allow_new_interface=True)
    kernel = FusedMoEKernel(prepare_finalize, experts)

    def run(x, weights, ids):
        return kernel.apply(x, case.w1, case.w2, weights, ids, MoEActivation.SILU, EXPERTS, case.expert_map, False)

    run(*static)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(*static)
    fresh = routed_batch(16)
    for old, new in zip(static, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(output, case.ours(*fresh))
    case.check(output, *fresh)


@pytest.mark.usefixtures("one_rank", "stock_vllm")
@pytest.mark.parametrize("name", ["w4a16", "w8a16", "fp8-block"])
def test_vllms_own_layer_runs_a_saved_checkpoint(name, tmp_path):
    """The plugin is off, so vLLM loads the tensors and chooses the kernel."""
    pytest.importorskip("compressed_tensors")
    from tests.integrations.vllm.saved import assert_saved_layer_matches

    init_workspace_manager(DEVICE)
    assert_saved_layer_matches(name, tmp_path, DEVICE)


@pytest.mark.usefixtures("one_rank", "plugin")
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("name", ["dense", "fp8", "compressed-int4"])
def test_vllms_layer_routes_in_our_kernels_in_a_cuda_graph(name, tokens):
    pytest.importorskip("compressed_tensors")
    from tests.integrations.vllm import checkpoints, engine
    from tests.support import engines

    config = engines.config_of(dtype=torch.bfloat16, quantization=engines.FORMATS[name][2], shared_intermediate_size=64)
    stored, vllm = checkpoints.checkpoint(config, name), engine.VllmConfig()
    vllm.scheduler_config.max_num_batched_tokens = 64
    with DEVICE:
        layer = engine.Layer(config, stored, vllm, shared_experts=engine.Shared(stored.weights, dtype=config.dtype))
        x, logits = engines.inputs(config, tokens)
    assert layer.method.fused is not None
    layer(x, logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(x, logits)
    logits.normal_()
    graph.replay()
    engines.assert_close(config, output, mb.reference.forward(config, stored.weights, x, router_logits=logits))
