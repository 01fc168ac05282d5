"""vLLM's own LoRA loader reads the adapters that we export, and its LoRA layers run on the plugin."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.lora import lora_model
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.model_loader import reload

import moe_backends as mb
from moe_backends import lora
from tests.integrations.vllm.checkpoints import checkpoint
from tests.integrations.vllm.engine import Layer
from tests.lora import files
from tests.support.engines import FORMATS, assert_close, config_of, inputs

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(adapter, layout, modules):
        adapter.save(tmp_path, layout, uniform=True)
        helper = PEFTHelper.from_local_dir(str(tmp_path), 128)
        helper.validate_legal(LoRAConfig(max_lora_rank=8))
        options = {"lora_model_id": 1, "device": "cpu", "dtype": torch.float32}
        return lora_model.LoRAModel.from_local_checkpoint(str(tmp_path), {"q_proj", *modules}, helper, **options).loras

    monkeypatch.setattr(lora_model, "PIN_MEMORY", False)
    return read


def assert_updates(packed, layer):
    packed.optimize()  # folds the scales into B
    for a, b, each in zip(packed.lora_a, packed.lora_b, (layer.gate, layer.down, layer.up), strict=True):
        files.assert_close(b @ a, files.update(each))


def test_moe_shared_loras(read):
    adapter, leaves = files.uneven(), ("w1", "w2", "w3")
    found = read(adapter, lora.Layout.MOE_SHARED_LORAS, [f"experts.{leaf}" for leaf in leaves])
    packed = PackedLoRALayerWeights.pack_moe_stacked([found[f"{EXPERTS}.{leaf}"] for leaf in leaves], EXPERTS)
    assert [len(stack) for stack in packed.lora_a + packed.lora_b] == [1, files.E, 1, files.E, 1, files.E]
    assert_updates(packed, adapter.layers[0])
    query, (a, b) = found["model.layers.0.self_attn.q_proj"], adapter.others.values()
    files.assert_close(query.scaling * query.lora_b @ query.lora_a, b @ a / 3)


def test_per_expert(read):
    adapter = files.uneven()
    names = [f"experts.{expert}.{role}_proj" for expert in range(files.E) for role in ("gate", "down", "up")]
    found = read(adapter, lora.Layout.PER_EXPERT, names)
    packed = PackedLoRALayerWeights.pack_moe([found[f"model.layers.0.mlp.{name}"] for name in names], EXPERTS)
    assert_updates(packed, adapter.layers[0])


def set_random_adapter(wrapper, slot, rank):
    """Write an adapter to one of vLLM's slots, and return its updates for the reference."""
    is_fused = isinstance(wrapper, FusedMoE3DWithLoRA)
    shapes = [(256, 256), (256, 128)] if is_fused else [(128, 256), (256, 128), (128, 256)]  # gate, down, up
    a = [torch.randn(8, rank, depth) / depth**0.5 for _, depth in shapes]
    b = [torch.randn(8, rows, rank) / rank**0.5 for rows, _ in shapes]
    wrapper.set_lora(slot, a, b)
    gate, down, *up = map(torch.matmul, b, a)
    return {"gate_up": torch.cat([gate, *up], 1), "down": down}


@pytest.mark.usefixtures("one_rank", "plugin")
@pytest.mark.parametrize(
    ("kind", "name"), [(FusedMoEWithLoRA, "dense"), (FusedMoEWithLoRA, "awq"), (FusedMoE3DWithLoRA, "fp8")]
)
def test_each_token_gets_its_own_adapter_also_after_a_reload(kind, name):
    config, engine = config_of(quantization=FORMATS[name][2]), VllmConfig()
    engine.lora_config = LoRAConfig(max_loras=3, max_lora_rank=8, lora_dtype=torch.float32)
    stored, punica = checkpoint(config, name), PunicaWrapperCPU(64, 8, "cpu")
    layer = Layer(config, engine=engine, quant_config=stored.quant_config)
    reload.record_metadata_for_reloading(layer.moe)
    layer.load(stored)
    layer.process()
    with set_current_vllm_config(engine):
        wrapper = kind(layer.moe)
    wrapper.create_lora_weights(3, engine.lora_config, SimpleNamespace(architectures=["Qwen3MoeForCausalLM"]))
    updates = {0: None, 10: set_random_adapter(wrapper, 0, 8)}
    wrapper.set_mapping(punica)
    set_random_adapter(wrapper, 2, 8)
    updates[30] = set_random_adapter(wrapper, 2, 3)  # it replaces the one before

    numbers, (x, logits) = [10, 0, 30, 30, 10, 0], inputs(config, 6)
    punica.update_metadata(LoRAMapping(numbers, numbers, is_prefill=False), [10, None, 30], 4, 64)

    def assert_rows_match(weights):
        for row, got in enumerate(layer(x, logits).split(1)):
            given = {"router_logits": logits[row, None], "updates": updates[numbers[row]]}
            assert_close(config, got, mb.reference.forward(config, weights, x[row, None], **given))

    assert_rows_match(stored.weights)
    newer = checkpoint(config, name)
    with set_current_vllm_config(engine):
        reload.initialize_layerwise_reload(layer.moe)
        # With LoRA on, vLLM reloads only the expert tensors that are named as in a PEFT model.
        tensors = {key.replace("_proj.", "_proj.base_layer."): tensor for key, tensor in newer.tensors.items()}
        layer.load(newer._replace(tensors=tensors))
        reload.finalize_layerwise_reload(layer.moe, None)
    assert_rows_match(newer.weights)
