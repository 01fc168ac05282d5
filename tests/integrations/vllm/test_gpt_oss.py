"""gpt-oss's own class of experts, loaded by its model's own code."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.models.gpt_oss import GptOssModel, GptOssRoutedExperts

from tests.integrations.vllm.checkpoints import quant_config
from tests.integrations.vllm.engine import Layer, assert_matches, process_groups
from tests.support.engines import config_of, mxfp4, on_two_ranks


def stored_experts(config):
    """Return the tensors as gpt-oss stores them, with gate and up interleaved, and the reference's weights."""
    tensors, weights, inner = {}, {}, config.intermediate_size
    for name, prefix, shape in (("gate_up", "w13", (2 * inner, 256)), ("down", "w2", (256, inner))):
        stored, values = zip(*(mxfp4(*shape, config.dtype) for _ in range(8)), strict=True)
        bias = torch.randn(8, shape[0]).to(config.dtype)
        tensors[f"{prefix}_weight"] = torch.stack([each["weight_packed"] for each in stored]).unflatten(2, (-1, 16))
        tensors[f"{prefix}_weight_scale"] = torch.stack([each["weight_scale"] for each in stored])
        tensors[f"{prefix}_bias"] = bias.clone()
        for key, tensor in ((name, torch.stack(values)), (f"{name}_bias", bias)):
            weights[key] = tensor if name == "down" else torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)
    return tensors, weights


def run_rank(rank, store):
    """Two ranks cannot divide a width of 96 into blocks of 32, so vLLM gives one 64 and pads the other's 32."""
    torch.set_num_threads(1)
    oracle._user_moe_activation_override = lambda: None  # it reads the model's config, and there is no model
    with process_groups(store, rank, tensor_parallel_size=2):
        options = {"activation": "swiglu_oai", "expert_bias": True, "quantization": "mxfp4", "dtype": torch.bfloat16}
        config, engine = (
            config_of(intermediate_size=96, **options),
            VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=2)),
        )
        (tensors, weights), mxfp4_config = stored_experts(config), quant_config({"quant_method": "gpt_oss_mxfp4"})
        layer = Layer(
            config,
            None,
            engine,
            quant_config=mxfp4_config,
            activation="swigluoai",
            routed_experts_cls=GptOssRoutedExperts,
        )
        assert layer.experts.moe_backends_verdict.detail.endswith("mxfp4")

        model = GptOssModel.__new__(GptOssModel)
        torch.nn.Module.__init__(model)
        model.mlp = torch.nn.ModuleDict({"experts": layer.moe})
        model.parallel_config, model.config = (
            engine.parallel_config,
            SimpleNamespace(num_local_experts=8, intermediate_size=96),
        )
        with set_current_vllm_config(engine):
            loaded = model._load_weights_mxfp4(8, 0, [(f"mlp.experts.{name}", t) for name, t in tensors.items()], [])
        assert len(loaded) == len(tensors)
        layer.process()
        layer.process()
        assert_matches(layer, config, weights)


@pytest.mark.usefixtures("plugin")
def test_mxfp4_on_two_ranks(tmp_path):
    on_two_ranks(run_rank, tmp_path / "store")
