"""Loading adapters that PEFT writes, and checking that PEFT loads the ones that are saved here."""

import copy
import dataclasses
import functools

import pytest
import torch

from moe_backends import lora
from tests.lora.files import assert_close, update
from tests.support.models import small_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
MODULES = ["gate_proj", "up_proj", "down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 5, r"1\.mlp\.experts\.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 7}}
CASES = {
    "qwen3-modules": ("qwen3_moe", {"target_modules": [*MODULES, "q_proj", "gate"]}),
    "qwen3-patterns": ("qwen3_moe", {"target_parameters": BOTH, "use_rslora": True, **PATTERNS}),
    "qwen3-gate-up": ("qwen3_moe", {"target_parameters": BOTH[:1]}),
    "qwen3-down": ("qwen3_moe", {"target_parameters": BOTH[1:]}),
    "qwen2-shared": ("qwen2_moe", {"target_parameters": BOTH, "target_modules": r".*shared_expert\.down_proj"}),
    "mixtral": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    "gpt-oss": ("gpt_oss", {"target_parameters": BOTH, **PATTERNS}),
    "gpt-oss-down": ("gpt_oss", {"target_parameters": BOTH[1:]}),
    "llama4-down": ("llama4_text", {"target_parameters": BOTH[1:]}),
}


@functools.cache
def base(family):
    return small_model(family, **({"moe_intermediate_size": 16} if family == "qwen3_moe" else {}))


def changes(model, family):
    """Return what PEFT's merge adds to each parameter."""
    before, after = base(family).state_dict(), model.merge_and_unload().state_dict()
    return {name: after[name] - tensor for name, tensor in before.items() if not torch.equal(after[name], tensor)}


def expert_changes(adapter, family):
    found = {}
    for layer in adapter.layers.values():
        if layer.gate:
            halves = update(layer.gate), update(layer.up)
            found[f"{layer.name}.experts.gate_up_proj"] = torch.stack(halves, 1 + (family == "gpt_oss")).flatten(1, 2)
        if layer.down:
            found[f"{layer.name}.experts.down_proj"] = update(layer.down)
    return {name: change.mT if family in ("gpt_oss", "llama4_text") else change for name, change in found.items()}


def assert_peft_merges(folder, family, wanted):
    found = changes(peft.PeftModel.from_pretrained(copy.deepcopy(base(family)), folder), family)
    assert found.keys() == wanted.keys()
    for name, change in wanted.items():
        assert_close(found[name], change)


@pytest.mark.parametrize("case", CASES)
def test_we_and_peft_read_each_other(tmp_path, case):
    family, options = CASES[case]
    config = peft.LoraConfig(r=3, lora_alpha=4, init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)
    model = peft.get_peft_model(copy.deepcopy(base(family)), config)
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    wanted, adapter = changes(model, family), lora.load(tmp_path / "peft")
    found = expert_changes(adapter, family)
    assert found.keys() == {name for name in wanted if ".experts." in name} != set()
    for name, change in found.items():
        assert_close(change, wanted[name])
    assert not any(layer.order_is_guessed for layer in adapter.layers.values())
    for layout in ["fused"] + ["per-expert"] * (family not in ("gpt_oss", "llama4_text")):
        adapter.save(tmp_path / layout, layout)
        assert_peft_merges(tmp_path / layout, family, wanted)


@pytest.mark.parametrize(("layout", "uniform"), [("per-expert", False), ("fused", False), ("per-expert", True)])
def test_peft_reads_a_gate_and_up_that_differ_in_rank_and_scale(tmp_path, layout, uniform):
    def factors(n, k, rank, scale):
        return lora.Factors(torch.randn(16, rank, k), torch.randn(16, n, rank), scale)

    name, sizes = "model.layers.1.mlp", [(16, 32, 2, 0.7), (16, 32, 3, 1.1), (32, 16, 4, 3.0)]
    layer = lora.LayerAdapter(16, *(factors(*size) for size in sizes), name)
    first = dataclasses.replace(layer, gate=factors(16, 32, 1, 2.0), name=name.replace("1", "0"))
    adapter = lora.Adapter({0: first, 1: layer}, interleaved=False)
    adapter.save(tmp_path, layout, uniform=uniform)
    assert_peft_merges(tmp_path, "qwen3_moe", expert_changes(adapter, "qwen3_moe"))
