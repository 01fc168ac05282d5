"""The rules that a model family keeps in its code rather than in its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moe_backends.config import RouterConfig


@dataclass(frozen=True)
class Family:
    """What holds unless config.json says otherwise.

    Attributes:
        activation: Stands in for the config's activation.
        limit: The activation's clamp.
        shared_experts: How many shared experts there are, each as wide as a routed one.
        grouped: Groups apply without a `topk_method` that asks for them.
        caveat: What a layer built from the config would not do as the model does.
    """

    router: RouterConfig = field(default_factory=RouterConfig)
    activation: str | None = None
    limit: float | None = None
    expert_bias: bool = False
    shared_experts: int = 0
    shared_expert_gate: bool = False
    grouped: bool = True
    caveat: str | None = None


_SOFTMAX = RouterConfig(renormalize=False)
_AFTER_TOP_K = RouterConfig(score_after_top_k=True, renormalize=False)
_BIASED_SIGMOID = RouterConfig("sigmoid", selection_bias=True)
_OWN_ROUTER = "so compute its routes yourself and pass routes="


def _biased_sigmoid(scale: float = 1.0, groups: tuple[int, int] = (1, 1), shared_experts: int = 1) -> Family:
    router = replace(_BIASED_SIGMOID, scale=scale, num_groups=groups[0], top_groups=groups[1])
    return Family(router, shared_experts=shared_experts)


_RULES: Mapping[str, Family] = {
    "mixtral minimax qwen3_vl_moe": Family(),
    "qwen3_moe olmoe flex_olmo jamba": Family(_SOFTMAX),
    "qwen2_moe": Family(_SOFTMAX, shared_expert_gate=True),
    "qwen3_next qwen3_5_moe": Family(shared_expert_gate=True),
    "hunyuan_v1_moe mistral4": Family(shared_experts=1),
    "granitemoe granitemoeshared granitemoehybrid": Family(_AFTER_TOP_K),
    "gpt_oss": Family(replace(_AFTER_TOP_K, logit_bias=True), activation="swiglu_oai", expert_bias=True),
    "llama4": Family(replace(_AFTER_TOP_K, scoring="sigmoid", weight_on_input=True), shared_experts=1),
    "ernie4_5_moe": Family(RouterConfig(selection_bias=True), shared_experts=2),
    "longcat_flash": Family(replace(_SOFTMAX, selection_bias=True, scale=6.0)),
    "deepseek_v2": Family(replace(_SOFTMAX, group_score="max"), shared_experts=2, grouped=False),
    "deepseek_v3 deepseek_v32 kimi_k2": _biased_sigmoid(2.5, (8, 4)),
    "glm4_moe glm4v_moe solar_open": _biased_sigmoid(),
    "glm4_moe_lite": _biased_sigmoid(1.8),
    "exaone_moe glm_moe_dsa": _biased_sigmoid(2.5),
    "kimi_linear": _biased_sigmoid(2.446),
    "hy_v3": _biased_sigmoid(2.826),
    "afmoe": _biased_sigmoid(shared_experts=2),
    "minimax_m2 lfm2_moe mimo_v2_flash": _biased_sigmoid(shared_experts=0),
    "dots1": Family(replace(_BIASED_SIGMOID, renormalize=False)),
    "nemotron_h": Family(_BIASED_SIGMOID, activation="relu2"),
    "deepseek_v4": Family(
        RouterConfig("sqrt_softplus", scale=1.5, selection_bias=True),
        activation="swiglu_clamp_input",
        limit=10.0,
        shared_experts=1,
        caveat=f"its hash layers choose experts by token id, {_OWN_ROUTER} in those",
    ),
    "gemma4": Family(caveat=f"its router normalises the input and scales each expert, {_OWN_ROUTER}"),
    "phimoe": Family(_SOFTMAX, caveat=f"it routes by SparseMixer, {_OWN_ROUTER}"),
}

FAMILIES: Mapping[str, Family] = {name: family for names, family in _RULES.items() for name in names.split()}
"""By `model_type`, less any `_text` at its end."""
