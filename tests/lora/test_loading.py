import json
import re

import pytest
import torch

from moe_backends import lora
from moe_backends.lora.formats.names import seems_routed
from tests.lora.files import BLOCK, WIDTH, E, H, R, assert_close, update, write

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def per_expert(experts=range(E)):
    shapes = {"gate_proj": (WIDTH, H), "up_proj": (WIDTH, H), "down_proj": (H, WIDTH)}
    return {
        f"experts.{expert}.{leaf}.lora_{side}": torch.randn(shape)
        for expert in experts
        for leaf, (n, k) in shapes.items()
        for side, shape in (("A", (R, k)), ("B", (n, R)))
    }


def wrapper(name, n, k):
    return {f"{name}.lora_A": torch.randn(E * R, k), f"{name}.lora_B": torch.randn(n, R * E)}


def fused():
    return wrapper("experts.base_layer", 2 * WIDTH, H) | wrapper("experts", H, WIDTH)


def product(tensors, name):
    a, b = tensors[f"{name}.lora_A"].double(), tensors[f"{name}.lora_B"].double()
    return torch.einsum("ore,eri->eoi", b.view(len(b), R, E), a.view(E, R, -1))


def base_folder(tmp_path, **config):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    return str(tmp_path / "base")


def test_experts_are_in_numeric_order_with_their_own_rank_and_alpha(tmp_path):
    tensors = per_expert(range(12))
    tensors |= {"experts.10.up_proj.lora_A": torch.randn(3, H), "experts.10.up_proj.lora_B": torch.randn(WIDTH, 3)}
    patterns = {"rank_pattern": {r"10\.up_proj": 3}, "alpha_pattern": {"down_proj": 5}}
    adapter = lora.load(write(tmp_path, tensors, use_rslora=True, **patterns))
    assert adapter.layout is lora.Layout.PER_EXPERT
    for role, each in adapter.layers[0].projections.items():
        for expert in range(12):
            a, b = (tensors[f"experts.{expert}.{role}_proj.lora_{side}"] for side in "AB")
            assert_close(update(each)[expert], (5 if role == "down" else R) / len(a) ** 0.5 * b @ a)
    with pytest.raises(KeyError, match="no expert factors for layer 1; the layers with some are: 0"):
        adapter.layers[1]


def test_a_file_may_skip_experts(tmp_path):
    tensors = {"experts.3.down_proj.lora_A": torch.ones(1, 1), "experts.3.down_proj.lora_B": torch.ones(1, 1)}
    layer = lora.load(write(tmp_path, tensors, r=1, lora_alpha=1)).layers[0]
    assert layer.is_partial
    assert update(layer.down).flatten().tolist() == [0, 0, 0, 1]
    base = base_folder(tmp_path, hidden_size=1, num_experts=6)
    layer = lora.load(write(tmp_path, tensors, r=1, lora_alpha=1, base_model_name_or_path=base)).layers[0]
    assert not layer.is_partial
    assert update(layer.down).flatten().tolist() == [0, 0, 0, 1, 0, 0]


def test_the_number_of_experts_must_match_the_base_model(tmp_path):
    base = base_folder(tmp_path, hidden_size=H, num_experts=6)
    for experts in ([0, 1], [0, 6]):
        with pytest.raises(ValueError, match=rf"experts\.{experts[1]}\..* experts, and the base has 6"):
            lora.load(write(tmp_path, per_expert(experts)), base=base)
    write(tmp_path, per_expert([0, 1]), target_modules=r".*experts\.(0|1)\..*_proj")
    lora.load(tmp_path).save(tmp_path / "again", "per-expert")
    assert lora.load(tmp_path / "again").layers[0].is_partial
    assert update(lora.load(tmp_path, base=base).layers[0].up).any((1, 2)).tolist() == [True] * 2 + [False] * 4


def test_a_file_is_refused_in_place_of_a_folder(tmp_path):
    (write(tmp_path, per_expert()) / "step200.safetensors").touch()
    with pytest.raises(ValueError, match="is a file; name the folder"):
        lora.load(tmp_path / "step200.safetensors")


def test_longcats_dense_mlps_are_not_taken_for_experts():
    assert not seems_routed("base_model.model.model.layers.0.mlps.1.down_proj.lora_A.weight")


def test_a_flat_b_is_rank_major(tmp_path):
    tensors = {"experts.lora_A": torch.randn(4, 1), "experts.lora_B": torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]])}
    down = lora.load(write(tmp_path, tensors, target_parameters=BOTH[1:], peft_version="0.22.0")).layers[0].down
    assert down.b[:, 0].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("config", "argument", "interleaved"),
    [
        ({}, None, None),
        ({}, True, True),
        ({"auto_mapping": {"base_model_class": "GptOssForCausalLM"}}, None, True),
        ({"base_model_name_or_path": "someone/GPT-OSS-tuned"}, None, True),
        ({"base_model_name_or_path": "someone/gpt-oss-tuned"}, False, False),
        ({"base_model_name_or_path": "someone/Qwen3-30B-A3B"}, None, False),
        ({"base_model_name_or_path": "someone/gpt-oss-20b-DeepSeek-V3-distill"}, None, None),
        ({"base_model_name_or_path": "someone/qwen3-coder-gpt-oss-distill"}, None, None),
        ("folder", None, True),
    ],
)
def test_the_order_of_gate_and_up(tmp_path, config, argument, interleaved):
    if config == "folder":
        config = {"base_model_name_or_path": base_folder(tmp_path, model_type="gpt_oss")}
    tensors = fused()
    layer = lora.load(write(tmp_path, tensors, target_parameters=BOTH, **config), interleaved=argument).layers[0]
    whole = product(tensors, "experts.base_layer")
    assert_close(update(layer.up), whole[:, 1::2] if interleaved else whole[:, WIDTH:])
    assert layer.gate.a is layer.up.a
    assert layer.order_is_guessed == (interleaved is None)


def test_transposition_is_detected_from_the_shapes_of_two_pairs(tmp_path):
    tensors = wrapper("experts.base_layer", H, 2 * WIDTH) | wrapper("experts", WIDTH, H)
    layer = lora.load(write(tmp_path, tensors, target_parameters=BOTH)).layers[0]
    assert_close(update(layer.gate), product(tensors, "experts.base_layer").mT[:, :WIDTH])
    assert_close(update(layer.down), product(tensors, "experts").mT)


@pytest.mark.parametrize(
    ("version", "base", "transposed"),
    [
        ("0.19.1", "", False),
        ("0.19.0", "", True),
        ("0.18.1", "x/qwen3_moe", True),
        ("0.18.1", "x/gpt-oss", False),
        ("0.18.1", "", None),
        ("0.19.1.dev0@abc", "x/qwen3_moe", None),
        (None, "x/qwen3_moe", None),
    ],
)
def test_the_peft_version_decides_whether_a_square_pair_is_transposed(tmp_path, version, base, transposed):
    tensors = wrapper("experts", H, H)
    write(tmp_path, tensors, target_parameters=BOTH[:1], peft_version=version, base_model_name_or_path=base)
    if transposed is None:
        with pytest.raises(ValueError, match=r"experts\.lora_A\.weight has an ambiguous layout.*peft_version"):
            lora.load(tmp_path)
    else:
        whole, layer = product(tensors, "experts"), lora.load(tmp_path, interleaved=False).layers[0]
        assert_close(update(layer.gate), (whole.mT if transposed else whole)[:, :WIDTH])
        assert layer.down is None


@pytest.mark.parametrize(
    ("layout", "name", "tensor", "message"),
    [
        (per_expert, "experts.3.donw_proj.lora_A", torch.ones(R, WIDTH), "its name fits no layout"),
        (per_expert, "expert.3.down_proj.lora_A", torch.ones(R, WIDTH), "its name fits no layout"),
        (per_expert, "exprets.lora_A", torch.ones(R, WIDTH), "its name fits no layout"),
        (per_expert, "experts.3.down_proj.lora_magnitude_vector", torch.ones(H), "its name fits no layout"),
        (per_expert, "experts.4.down_proj.lora_A", torch.ones(R, WIDTH), "has no lora_B"),
        (per_expert, "experts.3.w2.lora_A", torch.ones(R, WIDTH), "has the same role"),
        (per_expert, "experts.down_proj.lora_B", torch.ones(1, H, R), "has the same role"),
        (per_expert, "experts.lora_A", torch.ones(E * R, WIDTH), "different layouts"),
        (per_expert, "experts.0.down_proj.lora_A", torch.ones(R, H), "intermediate size is 6"),
        (per_expert, "experts.1.up_proj.lora_A", torch.ones(3, H), "rank must be 2"),
        (per_expert, "experts.1.up_proj.lora_A", torch.ones(R, H).int(), "has dtype"),
        (per_expert, "experts.1.up_proj.lora_A", torch.full((R, H), torch.nan), "NaN"),
        (fused, "experts.lora_A", torch.ones(3 * R, WIDTH), "must start with [8]"),
        (fused, "experts.lora_B", torch.ones(H, E, R), "must end with [8]"),
        (fused, "experts.lora_B", torch.ones(H + 1, E * R), "fit no hidden and intermediate size"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, layout, name, tensor, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        lora.load(write(tmp_path, layout() | {name: tensor}))
    assert f"{BLOCK}.{name}.weight" in str(error.value)


@pytest.mark.parametrize("targeted", [None, BOTH])
def test_the_config_must_name_the_projection_of_a_single_pair(tmp_path, targeted):
    with pytest.raises(ValueError, match=r"experts\.lora_A\.weight has an ambiguous layout.*target_parameters"):
        lora.load(write(tmp_path, wrapper("experts", H, WIDTH), target_parameters=targeted, peft_version="0.22.0"))


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"alora_invocation_tokens": [1]},
        {"use_the_next_variant": True},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"lora_alpha": "16"},
        {"rank_pattern": {"(": 2}},
        {"moe_backends": {"version": 2}},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, config):
    with pytest.raises(ValueError, match=f"adapter_config.json: {next(iter(config))}"):
        lora.load(write(tmp_path, per_expert(), **config))


def test_truncated_files_and_pickles_are_refused(tmp_path):
    path = write(tmp_path, per_expert()) / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="truncated or damaged"):
        lora.load(tmp_path)
    path.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never pickles"):
        lora.load(tmp_path)
