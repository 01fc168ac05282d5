"""Reading config.json."""

import json

import pytest
import torch

import moe_backends as mb

SIZES = {"hidden_size": 64, "intermediate_size": 32}
PLAIN = {**SIZES, "num_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        (tmp_path / "config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return mb.MoEConfig.from_pretrained(tmp_path, **overrides)

    return read


@pytest.mark.parametrize("experts", ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"])
@pytest.mark.parametrize("top_k", ["num_experts_per_tok", "top_k_experts"])
def test_every_alias_gives_the_same_config(read, experts, top_k):
    flat = {**SIZES, experts: 8, top_k: 2}
    assert read(flat) == read({"hidden_size": 1152, "text_config": flat}) == mb.MoEConfig(64, 32, 8, 2)


def test_routing_keys_apply_with_no_model_type(read):
    keys = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 4, "topk_group": 2}
    keys |= {"routed_scaling_factor": 2.5, "norm_topk_prob": False, "n_shared_experts": 2, "moe_intermediate_size": 16}
    assert read({**PLAIN, **keys, "torch_dtype": "float16"}) == mb.MoEConfig(
        64, 16, 8, 2,
        shared_intermediate_size=32, router=mb.RouterConfig("sigmoid", False, 2.5, 4, 2, True), dtype=torch.float16,
    )  # fmt: skip


def test_a_sampling_top_k_is_not_the_routers(read):
    assert read({**PLAIN, "top_k": 50}).top_k == 2


def test_a_value_for_each_layer_is_read_if_all_agree(read):
    assert read({**SIZES, "num_experts": 8, "moe_topk": [2, 2, 2]}).top_k == 2


def test_overrides(read):
    config = read({**PLAIN, "quantization_config": {"quant_method": "fp8"}}, quantization=None, num_redundant_experts=2)
    assert config.num_physical_experts == 10


def test_an_override_replaces_a_key_that_would_be_refused(read):
    content = {**PLAIN, "model_type": "mixtral", "norm_topk_prob": False, "dtype": "float8", "hidden_act": "mish"}
    assert read(content, router=mb.RouterConfig(), dtype=torch.bfloat16, activation="silu") == read(PLAIN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(read, encoding):
    assert read(json.dumps(PLAIN, indent=2).replace("\n", "\r\n").encode(encoding)) == read(PLAIN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({**PLAIN, "n_routed_experts": 16}, "num_experts=8, n_routed_experts=16"),
        ({"num_experts": 4, "text_config": PLAIN}, "num_experts=4, text_config.num_experts=8"),
        ({**PLAIN, "moe_topk": [2, 4]}, r"moe_topk=\[2, 4\]"),
        (
            {**SIZES, "num_experts_per_tok": 2},
            "tried num_experts, num_local_experts, n_routed_experts, moe_num_experts",
        ),
        ({**SIZES, "num_experts": 8}, "tried num_experts_per_tok, top_k_experts"),
        ({**PLAIN, "num_experts": "8"}, "num_experts must be an integer"),
        ({**PLAIN, "num_experts": 5000}, "at most 4096"),
        ({**PLAIN, "hidden_act": "mish"}, "hidden_act must be one of"),
        ({**PLAIN, "hidden_act": "silu", "hidden_activation": "gelu"}, "conflicting values"),
        ({**PLAIN, "scoring_func": "tanh"}, "scoring_func must be one of"),
        ({**PLAIN, "norm_topk_prob": "false"}, "norm_topk_prob must be a bool"),
        ({**PLAIN, "swiglu_limit": 7}, "swiglu_limit"),
        ({**PLAIN, "swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({**PLAIN, "moe_latent_size": "16"}, "moe_latent_size must be an integer"),
        ({**PLAIN, "routed_expert_hidden_size": 16, "latent_moe_use_norm": True}, "needs rms_norm_eps"),
        ({**PLAIN, "hidden_act": "situ", "activation_situ_beta": 4}, "needs activation_situ_linear_beta"),
        ({**PLAIN, "quantization_config": {"quant_method": "fp8", "moe_quant_algo": "INT4"}}, "moe_quant_algo"),
        ({**PLAIN, "n_group": 3}, "n_group=3 does not divide"),
        ({**PLAIN, "routed_scaling_factor": 10**400}, "routed_scaling_factor must be positive and finite"),
        ({**PLAIN, "vision_config": {"depth": 10**6}}, "vision_config.depth must be at most 4096"),
        ({**PLAIN, "configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({**PLAIN, "quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq' is not supported"),
        ({"text_config": "gemma"}, "text_config must be a dict"),
        (b'{"num_experts": 8, "num_experts": 4}', "num_experts twice"),
        (b'{"num_experts": 8', "not valid JSON"),
        (b"", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "must hold a JSON object"),
    ],
)
def test_an_error_names_the_file_and_the_key(read, content, message):
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        read(content)


def test_a_file_over_16_mib_is_refused(read):
    with pytest.raises(ValueError, match="over 16 MiB"):
        read(json.dumps(PLAIN).encode() + b" " * 2**24)


@pytest.mark.parametrize(("model_type", "message"), [("phimoe", "SparseMixer"), ("novel_moe", "not known")])
def test_rules_that_a_config_cannot_express_are_reported(read, model_type, message):
    with pytest.warns(UserWarning, match=message):
        read({**PLAIN, "model_type": model_type})


def test_a_missing_folder_or_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        mb.MoEConfig.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        mb.MoEConfig.from_pretrained(str(tmp_path / "absent"))
