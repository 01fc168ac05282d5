"""The MoE settings that each model family hard-codes in its modeling code, and so leaves out of config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from moe_backends.config import RouterConfig


@dataclass(frozen=True)
class Family:
    """One family's defaults, which apply unless config.json overrides them.

    Attributes:
        reads: The settings that the family's code reads from its config, separated by spaces: any of scoring,
            renormalize, scale, num_groups and topk_method. A config that changes one of the others is rejected.
        activation: The only activation that is supported for this family, if it is fixed.
        limit: The value at which the activation clamps.
        shared_experts: The number of shared experts, each as wide as a routed expert.
        grouped: Group-limited routing applies even if no `topk_method` asks for it.
        interleaved: Gate and up rows alternate in the fused tensors of its checkpoints.
        needs: The sizes that config.json must give, separated by spaces, because the family's own defaults differ
            from the generic ones: "width" (of an expert, as distinct from a dense MLP), "shared_width" or
            "zero_experts".
        clamps_by_layer: The config has per-layer lists of limits to apply after SiLU, one list for the routed experts
            and one for the shared expert.
        modalities: Text and images have separate experts, and the config gives a width for each.
        returns: What its block in transformers returns in addition to the output: "scores", "logits", or
            "flat logits" if the output and the logits are both flattened.
        own_router: A `RouterConfig` cannot express its router, so a layer loads only the routed experts.
        caveat: How a layer built from the config would differ from the model. It is shown as a warning.
    """

    router: RouterConfig
    reads: str = ""
    activation: str | None = None
    limit: float | None = None
    expert_bias: bool = False
    shared_experts: int = 0
    shared_expert_gate: bool = False
    grouped: bool = True
    interleaved: bool = False
    needs: str = "width"
    clamps_by_layer: bool = False
    modalities: bool = False
    returns: str = ""
    own_router: bool = False
    caveat: str | None = None

    def is_grouped(self, topk_method: str | None) -> bool:
        """Return whether routing is group-limited under a config's `topk_method`."""
        return topk_method != "greedy" if topk_method and "topk_method" in self.reads.split() else self.grouped


_PLAIN = RouterConfig()
_SOFTMAX = RouterConfig(renormalize=False)
_AFTER_TOP_K = RouterConfig(score_after_top_k=True, renormalize=False)
_BIASED_SIGMOID = RouterConfig("sigmoid", selection_bias=True)
_DEEPSEEK_READS = "renormalize scale num_groups"
_BOTH_WIDTHS = "width shared_width"
_OWN_ROUTER = "so compute its routes yourself and pass routes="


def _biased_sigmoid(scale: float = 1.0, groups: tuple[int, int] = (1, 1), shared_experts: int = 1) -> Family:
    router = replace(_BIASED_SIGMOID, scale=scale, num_groups=groups[0], top_groups=groups[1])
    return Family(router, _DEEPSEEK_READS, shared_experts=shared_experts)


UNKNOWN = Family(_PLAIN, f"scoring topk_method {_DEEPSEEK_READS}", needs="")

_RULES: Mapping[str, Family] = {
    "mixtral minimax": Family(_PLAIN, needs=""),
    "qwen3_vl_moe": Family(_PLAIN),
    "qwen3_moe": Family(_SOFTMAX, "renormalize"),
    "olmoe flex_olmo": Family(_SOFTMAX, "renormalize", needs=""),
    "jamba": Family(_SOFTMAX, needs=""),
    "qwen2_moe": Family(_SOFTMAX, "renormalize", shared_expert_gate=True, needs=_BOTH_WIDTHS),
    "qwen3_next": Family(_PLAIN, "renormalize", shared_expert_gate=True, needs=_BOTH_WIDTHS),
    "qwen3_5_moe": Family(_PLAIN, shared_expert_gate=True, needs=_BOTH_WIDTHS),
    "hunyuan_v1_moe": Family(_PLAIN, shared_experts=1, needs=""),
    "mistral4": Family(_PLAIN, _DEEPSEEK_READS, shared_experts=1),
    "granitemoe granitemoeshared": Family(_AFTER_TOP_K, "renormalize", needs=""),
    "granitemoehybrid": Family(_AFTER_TOP_K, "renormalize", needs="shared_width"),
    "gpt_oss": Family(
        replace(_AFTER_TOP_K, logit_bias=True),
        "renormalize",
        activation="swiglu_oai",
        expert_bias=True,
        interleaved=True,
        needs="",
        returns="scores",
    ),
    "llama4": Family(
        replace(_AFTER_TOP_K, scoring="sigmoid", weight_on_input=True), shared_experts=1, needs="", returns="logits"
    ),
    "ernie4_5_moe": Family(RouterConfig(selection_bias=True), shared_experts=2),
    "ernie4_5_vl_moe": Family(
        RouterConfig(selection_bias=True), shared_experts=2, modalities=True, returns="flat logits"
    ),
    "longcat_flash": Family(replace(_SOFTMAX, selection_bias=True, scale=6.0), "scale", needs="width zero_experts"),
    "deepseek_v2": Family(
        replace(_SOFTMAX, group_score="max"), "scale num_groups topk_method", shared_experts=2, grouped=False
    ),
    "deepseek_v3 deepseek_v32 kimi_k2": _biased_sigmoid(2.5, (8, 4)),
    "glm4_moe glm4v_moe solar_open": _biased_sigmoid(),
    "glm4_moe_lite": _biased_sigmoid(1.8),
    "exaone_moe glm_moe_dsa sarvam_moe sarvam_mla": _biased_sigmoid(2.5),
    "kimi_linear": _biased_sigmoid(2.446),
    "mimo_v2_flash": _biased_sigmoid(shared_experts=0),
    "bailing_hybrid": replace(_biased_sigmoid(2.5, (8, 4)), clamps_by_layer=True),
    "step3p5 step3p7": Family(_BIASED_SIGMOID, "scale", needs=_BOTH_WIDTHS, clamps_by_layer=True),
    "hy_v3": Family(replace(_BIASED_SIGMOID, scale=2.826), "scale", shared_experts=1),
    "afmoe": Family(_BIASED_SIGMOID, "scale", shared_experts=2),
    "minimax_m2": Family(_BIASED_SIGMOID, needs=""),
    "minimax_m3 minimax_m3_vl": Family(
        replace(_BIASED_SIGMOID, scale=2.0), "scale", activation="swiglu_oai", needs="shared_width"
    ),
    "lfm2_moe": Family(_BIASED_SIGMOID, "renormalize scale", activation="silu"),
    "dots1": Family(replace(_BIASED_SIGMOID, renormalize=False), _DEEPSEEK_READS),
    "nemotron_h": Family(_BIASED_SIGMOID, _DEEPSEEK_READS, activation="relu2", needs=_BOTH_WIDTHS),
    "deepseek_v4": Family(
        RouterConfig("sqrt_softplus", scale=1.5, selection_bias=True),
        "scale scoring",
        activation="swiglu_clamp_input",
        limit=10.0,
        shared_experts=1,
        caveat=f"its hash layers choose experts by token id, {_OWN_ROUTER} in those",
    ),
    "gemma4": Family(
        _PLAIN, own_router=True, caveat=f"its router normalises the input and scales each expert, {_OWN_ROUTER}"
    ),
    "phimoe": Family(_SOFTMAX, needs="", own_router=True, caveat=f"it routes by SparseMixer, {_OWN_ROUTER}"),
}

FAMILIES: Mapping[str, Family] = {name: family for names, family in _RULES.items() for name in names.split()}
"""The families by `model_type`, without any `_text` suffix."""
