"""vLLM's own LoRA loader reads the adapters that we export."""

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora import lora_model
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper

from moe_backends import lora
from tests.lora import files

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
