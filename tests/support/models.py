"""Small models built from transformers' own classes, sized so that each of a family's rules affects the output."""

import pytest
import torch
import transformers

_SMALL = {
    "vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_layers": 1,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 128,
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2), "head_dim": 16,
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"], 48),
    **dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], 24),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 40),
    **dict.fromkeys(["shared_intermediate_size", "share_expert_dim"], 40),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 16),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"], 3),
    **dict.fromkeys(["routed_scaling_factor", "route_scale", "router_scaling_factor"], 1.7),
    "moe_router_scaling_factor": 1.7,
    "n_group": 4, "topk_group": 2, "zero_expert_num": 4, "first_k_dense_replace": 1, "num_dense_layers": 1,
    "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
_ATTENTION = {"layer_types": ["full_attention"] * 2}
_CLAMPS = [0.3, 0.5], [0.7, 0]
FAMILIES = {
    **{name: {} for name in ("mixtral", "qwen2_moe", "olmoe", "gpt_oss", "granitemoe", "llama4_text", "minimax_m2")},
    **{name: {} for name in ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "hunyuan_v1_moe", "exaone_moe", "hy_v3")},
    **{name: {} for name in ("afmoe", "longcat_flash", "sarvam_moe", "sarvam_mla")},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": _ATTENTION,
    "minimax_m3_vl_text": {**_ATTENTION, "swiglu_limit": 0.5, "rotary_dim": 8, "mlp_layer_types": ["sparse"] * 2},
    "qwen3_5_moe_text": _ATTENTION,
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "mamba_n_heads": 2},
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "lfm2_moe": _ATTENTION,
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.2},
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "ernie4_5_moe": {"moe_num_shared_experts": 2},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [24, 8],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
    "bailing_hybrid": {
        **_ATTENTION, "first_k_dense_replace": 0, "num_local_experts": 16, "num_experts_per_tok": 3,
        "expert_swiglu_limit_list": _CLAMPS[0], "share_expert_swiglu_limit_list": _CLAMPS[1],
    },
    "step3p5": {
        "mlp_layer_types": ["sparse"] * 2, "sliding_window": 8,
        "swiglu_limits": _CLAMPS[0], "swiglu_limits_shared": _CLAMPS[1],
    },
}  # fmt: skip
OWN_ROUTER = {"phimoe", "gemma4_text"}
_BARE = {"ernie4_5_vl_moe_text": "Ernie4_5_VLMoeTextModel", "step3p5": "Step3p7TextModel"}


def small_model(family, **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    kind = transformers.CONFIG_MAPPING[family]
    sizes = {key: value for key, value in _SMALL.items() if key in kind().to_dict()}
    config = kind(**sizes | FAMILIES.get(family, {}) | options)
    if family in _BARE:
        model = getattr(transformers, _BARE[family])._from_config(config, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        is_factor = tensor.dim() <= 1 and "bias" not in name
        tensor.normal_(float(is_factor), 0.2)
    return model.eval()


def logits(model, **keywords):
    """Return the logits for fixed tokens, or the last hidden state if the model has no head."""
    tokens = torch.randint(3, 64, (2, 11), generator=torch.Generator().manual_seed(1)).to(model.device)
    with torch.no_grad():
        return model(tokens, use_cache=False, **keywords)[0]
