"""Checkpoints that Quark and bitsandbytes wrote, against their own decoders. `write_fixtures.py` made them."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import moe_backends as mb
from moe_backends.integrations.transformers.accelerating import Options
from moe_backends.integrations.transformers.quantizing import quantize_checkpoint
from tests.checkpoints.write_fixtures import WRITERS, WRITTEN
from tests.support.cases import assert_close
from tests.support.checkpoints import BLOCK, check_reopening, check_shards, format_name, sketch

pytestmark = pytest.mark.filterwarnings("ignore:no format holds|.* is unused|gate and up share")

FORMATS = {
    "quark-fp8": "w8a8-fp8",
    "quark-mxfp4": "w4a4-mxfp4",
    "quark-gpt-oss": "mxfp4",
    "quark-nvfp4": "nvfp4",
    "quark-int4": "w4a16",
    "quark-uint4": "w4a16",
    "quark-int4-fp8": "w4a16",
    "quark-int8": "w8a8-int8",
    "quark-int8-weights": "w8a16",
    "quark-int4-int8": "w4a8",
    "bitsandbytes-int8": "w8a16",
}
BF16_ROUNDING = 4e-3  # of the libraries' decoders


def matrix(model, weights, module):
    """Return the loaded matrix of a module of the checkpoint. gpt-oss stores gate and up rows in turn."""
    if ".experts." not in module:
        return model.get_submodule(module).weight
    expert, role = sorted(module.split(".")[-2:])
    if role.startswith("down"):
        return weights["down"][int(expert)]
    halves = weights["gate_up"][int(expert)].chunk(2)
    return torch.stack(halves, 1).flatten(0, 1) if role.startswith("gate_up") else halves[role == "up_proj"]


@pytest.mark.parametrize("name", WRITERS)
def test_loading_generating_saving_and_reopening(tmp_path, name):
    folder = WRITTEN / name
    model = mb.load_model(folder, "cpu", dtype=torch.float32)
    layer = mb.MoELayer.from_pretrained(folder, device="cpu", dtype=torch.float32)
    assert format_name(layer.config) == format_name(mb.MoEConfig.from_pretrained(folder)) == FORMATS.get(name)
    assert ("expanded from bitsandbytes" in str(model.moe_report)) == (name not in FORMATS)
    weights = model.get_submodule(BLOCK).layer.read_weights()
    torch.testing.assert_close(weights, layer.read_weights(), rtol=0, atol=0)
    sketches = safetensors.torch.load_file(folder / "sketches.safetensors")
    assert len(sketches) >= 8
    for module, want in sketches.items():
        assert_close(sketch(matrix(model, weights, module)), want, BF16_ROUNDING)
    check_shards(folder, layer)
    check_reopening(model, tmp_path)


@pytest.mark.filterwarnings("ignore:only moe_backends will open")
@pytest.mark.parametrize("name", ["bitsandbytes-nf4", "bitsandbytes-gpt-oss"])
def test_expanded_experts_are_packed_only_on_request(tmp_path, name):
    folder, prompt = WRITTEN / name, torch.arange(9)[None]
    with pytest.warns(UserWarning, match="the routed experts expanded from bitsandbytes nf4; to pack them"):
        expanded = mb.load_model(folder, "cpu", dtype=torch.float32)
    with pytest.raises(ValueError, match=r"is already bitsandbytes nf4.*requantize=True"):
        mb.load_model(folder, "cpu", quantization="w8a16")
    packed = mb.load_model(folder, "cpu", quantization="w8a16", requantize=True)
    assert str(packed.moe_report).endswith("in w8a16")
    weights = [model.get_submodule(BLOCK).layer.read_weights() for model in (packed, expanded)]
    assert_close(weights[0]["gate_up"], weights[1]["gate_up"], 0.01)
    options = Options("w8a16", requantize=True)
    quantize_checkpoint(folder, tmp_path, options, torch.device("cpu"), 10**9, lambda done, total: None)
    assert torch.equal(mb.load_model(tmp_path, "cpu")(prompt).logits, packed(prompt).logits)


def test_expanded_experts_can_be_offloaded(tmp_path):
    folder, prompt = WRITTEN / "bitsandbytes-gpt-oss", torch.arange(9)[None]
    places = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    model = mb.load_model(folder, device_map=places, offload_folder=tmp_path, dtype=torch.float32)
    assert_close(model(prompt).logits, mb.load_model(folder, "cpu", dtype=torch.float32)(prompt).logits)


_FP6 = {"dtype": "fp6_e3m2", "qscheme": "per_group", "group_size": 32, "ch_axis": -1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"export": {"weight_format": "fake_quantized"}}, "weight_format.*'fake_quantized'"),
        ({"algo_config": [{"name": "rotation", "r4": True}]}, "rotations at run time"),
        ({"layer_quant_config": {"*.experts.*": {"weight": _FP6}}}, "no format has weights.*fp6_e3m2"),
        ({"layer_type_quant_config": {"Linear": {"weight": _FP6 | {"ch_axis": 0}}}}, "ch_axis must be"),
        ({"global_quant_config": {"weight": _FP6, "output_tensors": _FP6}}, "a quantized bias or output"),
    ],
)
def test_what_quark_writes_and_no_layer_computes(tmp_path, change, message):
    folder = shutil.copytree(WRITTEN / "quark-mxfp4", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"config.json.*experts.*{message}"):
        mb.load_model(folder, "cpu")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (b"\xff", "bitsandbytes__fp4 is damaged"),
        (b'{"shape": [64, 96], "blocksize": 0}', "is damaged.*blocksize"),
        (b'{"shape": [96, 64], "blocksize": 64}', r"weight unpacks to \[96, 64\]; the config implies \[64, 96\]"),
        (b'{"shape": [64, 96], "blocksize": 128}', "weight.absmax has shape"),
    ],
)
def test_a_damaged_state_of_bitsandbytes(tmp_path, state, message):
    folder = shutil.copytree(WRITTEN / "bitsandbytes-fp4", tmp_path / "model")
    tensors = safetensors.torch.load_file(WRITTEN / "bitsandbytes-fp4" / "model.safetensors")
    name = f"{BLOCK}.experts.1.down_proj.weight.quant_state.bitsandbytes__fp4"
    tensors[name] = torch.tensor(list(state), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"model.safetensors: {BLOCK}.experts.1.down_proj.*{message}"):
        mb.MoELayer.from_pretrained(folder, device="cpu")
