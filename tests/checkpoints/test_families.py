"""`MoEConfig.from_pretrained` gives each family's own rules: a layer built from it matches the family's block."""

import contextlib
import json
import re
import warnings

import pytest
import torch
import transformers

import moe_backends as mb
from moe_backends.checkpoints.families import FAMILIES
from tests.support.cases import assert_close
from tests.support.families import small_config, small_module

OTHER_ROUTER = {"gemma4", "phimoe"}
# These have no block class of their own, or have two. tests/integrations builds their whole models instead.
ALIASES = {"kimi_k2", "sarvam_moe", "sarvam_mla", "step3p7", "minimax_m3", "ernie4_5_vl_moe"}
TESTED = FAMILIES.keys() - OTHER_ROUTER - ALIASES
OPTIONS = {
    "deepseek_v2": {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 3.0},
    "deepseek_v4": {"swiglu_limit": 0.5},
    "dots1": {"n_shared_experts": 2},
    "lfm2_moe": {"routed_scaling_factor": 2.0},
    "afmoe": {"route_scale": 2.0},
}
# Keys that a config.json may leave out, to get the family's default.
OPTIONAL = re.compile(
    r"norm_topk_prob|moe_renormalize|scal\w+_factor|n_group|num_expert_group|topk_group|shared_experts|swiglu_|scoring_func|use_expert_bias|hidden_act$"
)


def load_from_block(layer, block):
    tensors = block.state_dict()

    def take(pattern):
        names = [name for name in tensors if re.search(pattern, name)]
        return torch.cat([tensors.pop(name) for name in sorted(names)]) if names else None

    weights = {
        "gate_up": take(r"^experts\.(gate_)?up_proj$"),
        "down": take(r"^experts\.down_proj$"),
        "gate_up_bias": take(r"^experts\.gate_up_proj_bias$"),
        "down_bias": take(r"^experts\.down_proj_bias$"),
        "shared_gate_up": take(r"^shared\w+\.(gate|up|gate_up)_proj"),
        "shared_down": take(r"^shared\w+\.down_proj"),
        "shared_expert_gate": take(r"^shared_expert_gate"),
        "selection_bias": take(r"correction_bias|expert_bias"),
        "router": take(r"^(gate|router)\..*weight"),
        "router_bias": take(r"^router\.bias"),
    }
    assert not tensors
    if weights["selection_bias"] is not None:
        weights["selection_bias"] = weights["selection_bias"].flatten()
    if getattr(block.experts, "is_transposed", "Llama4" in type(block).__name__):
        weights["gate_up"], weights["down"] = weights["gate_up"].mT, weights["down"].mT
    if not getattr(block.experts, "is_concatenated", True):
        for name in ("gate_up", "gate_up_bias"):
            weights[name] = torch.cat([weights[name][:, 0::2], weights[name][:, 1::2]], 1)
    layer.load_weights(**weights)


def read(tmp_path, content):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*hash layers")
        return mb.MoEConfig.from_pretrained(tmp_path, dtype=torch.float32)


def text_config(family, **options):
    return small_config(f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family, **options)


def compare_with_block(family, tmp_path, **changes):
    """Check the layer against the family's block. Return the error message if the config is refused, or else None."""
    if family == "longcat_flash" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release stores rows for the zero experts too")
    options = {"shared_intermediate_size": 0} if family == "granitemoehybrid" else OPTIONS.get(family, {})
    config = text_config(family, **options | changes)
    try:
        layer = mb.MoELayer(read(tmp_path, config.to_dict()), "cpu")
    except ValueError as error:
        return str(error)
    block = small_module(config, r"(Moe|MoE|MOE|Sparse(Moe|MoE)Block|GptOssMLP)$")
    load_from_block(layer, block)
    x = torch.randn(1, 50, 32)
    want = block(x)
    assert_close(layer(x), (want[0] if isinstance(want, tuple) else want).view(x.shape))
    return None


@pytest.mark.parametrize("family", sorted(TESTED))
def test_the_layer_matches_the_familys_block(family, tmp_path):
    assert compare_with_block(family, tmp_path) is None


@pytest.mark.parametrize("family", sorted(TESTED))
def test_a_key_left_out_gets_the_familys_default(family, tmp_path):
    content = text_config(family).to_dict()
    abridged = {key: value for key, value in content.items() if not OPTIONAL.search(key)}
    assert read(tmp_path, abridged) == read(tmp_path, content)


# These sets give the expected refusals. They are not derived from FAMILIES, so that a mistake there is caught.
ALWAYS_RENORMALIZE = {
    "afmoe", "deepseek_v4", "ernie4_5_moe", "hunyuan_v1_moe", "hy_v3", "minimax", "minimax_m2", "mixtral",
    "minimax_m3_vl", "qwen3_5_moe", "qwen3_vl_moe", "step3p5",
}  # fmt: skip
NEVER_RENORMALIZE = {"deepseek_v2", "jamba", "llama4", "longcat_flash"}
LIKE_DEEPSEEK_V3 = {
    "bailing_hybrid", "deepseek_v3", "deepseek_v32", "dots1", "exaone_moe", "glm4_moe", "glm4_moe_lite", "glm4v_moe",
    "glm_moe_dsa", "kimi_linear", "mimo_v2_flash", "nemotron_h", "solar_open",
}  # fmt: skip
READ_GROUPS = LIKE_DEEPSEEK_V3 | {"deepseek_v2", "mistral4"}
READ_SCALE = READ_GROUPS | {"afmoe", "deepseek_v4", "hy_v3", "lfm2_moe", "longcat_flash", "minimax_m3_vl", "step3p5"}
BIASED_SIGMOID = LIKE_DEEPSEEK_V3 | {"afmoe", "hy_v3", "lfm2_moe", "minimax_m2", "minimax_m3_vl", "step3p5"}
SELECTION_BIAS = BIASED_SIGMOID | {"deepseek_v4", "ernie4_5_moe", "longcat_flash"}


@pytest.mark.parametrize("family", sorted(TESTED))
@pytest.mark.parametrize(
    ("aliases", "value", "refused_by"),
    [
        ("norm_topk_prob moe_renormalize", False, ALWAYS_RENORMALIZE),
        ("norm_topk_prob moe_renormalize", True, NEVER_RENORMALIZE),
        ("routed_scaling_factor route_scale router_scaling_factor moe_router_scaling_factor", 1.7, TESTED - READ_SCALE),
        ("n_group num_expert_group", 4, TESTED - READ_GROUPS),
        ("topk_method", "greedy", SELECTION_BIAS),
        ("topk_method", "group_limited_greedy", TESTED - {"deepseek_v2"}),
        ("moe_norm_min", 1.0, TESTED),
        ("scoring_func", "sigmoid", TESTED - BIASED_SIGMOID - {"deepseek_v4", "llama4"}),
        ("hidden_act mlp_hidden_act", "gelu", {"deepseek_v4", "gpt_oss", "lfm2_moe", "minimax_m3_vl", "nemotron_h"}),
    ],
)
def test_a_changed_key_is_followed_as_the_family_does_or_refused(family, aliases, value, refused_by, tmp_path):
    known = text_config(family).to_dict()
    key = next((key for key in aliases.split() if key in known), aliases.split()[0])
    refusal = compare_with_block(family, tmp_path, **{key: value})
    assert (refusal is not None) == (family in refused_by), refusal
    assert refusal is None or re.search(f"{key} asks for|needs num_groups=1", refusal)


@pytest.mark.parametrize("family", sorted(TESTED))
def test_no_single_key_left_out_silently_changes_the_layer(family, tmp_path):
    content = text_config(family).to_dict()
    want = read(tmp_path, content)
    for left_out in content.keys() - {"model_type"}:
        with contextlib.suppress(ValueError):
            assert read(tmp_path, {key: value for key, value in content.items() if key != left_out}) == want, left_out


def test_a_null_means_off(tmp_path):
    assert compare_with_block("deepseek_v3", tmp_path, norm_topk_prob=None) is None
    content = text_config("deepseek_v2").to_dict() | {"n_shared_experts": None}
    assert read(tmp_path, content).shared_intermediate_size == 0
