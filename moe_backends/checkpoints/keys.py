"""Looking up settings in a config.json, where each family has its own key for the same setting."""

from collections.abc import Iterator, Mapping
from typing import Any

from moe_backends.base.checks import check_int, check_type

# The aliases of each setting. If several are present, their values must be equal.
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K = (
    "num_experts_per_tok",
    "top_k_experts",
    "num_experts_per_token",
    "experts_per_token",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size")
LATENT = ("moe_latent_size", "routed_expert_hidden_size")
SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)
SCALE = ("routed_scaling_factor", "route_scale", "router_scaling_factor", "moe_router_scaling_factor")
RENORMALIZE = ("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight")
GROUPS = ("n_group", "num_expert_group")
SELECTION_BIAS = ("use_expert_bias", "use_routing_bias", "moe_router_enable_expert_bias", "use_moe_router_bias")
SCORING = ("scoring_func", "score_func", "score_function", "moe_router_activation_func", "moe_router_activation")
ACTIVATION = ("hidden_activation", "hidden_act")
LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")
SHARED_LIMITS = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
LAYERS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")  # not aliases: LongCat has two, which differ
_BY_LAYER = (*EXPERTS, *TOP_K, *SHARED_COUNT, *LIMITS, *SHARED_LIMITS)


class ConfigKeys:
    """The language model's settings: `text_config` if that gives the number of experts, otherwise the top level."""

    def __init__(self, content: Mapping[str, Any], layer: int | None) -> None:
        nested: Mapping[str, Any] = content.get("text_config") or {}
        check_type("text_config", nested, dict)
        content, nested = _select_layer(content, layer), _select_layer(nested, layer)
        has_experts = any(nested.get(key) is not None for key in EXPERTS)
        self._section, self._fallback = (nested, content) if has_experts else (content, nested)
        for aliases in (EXPERTS, TOP_K):
            outer = {key: content.get(key) for key in aliases}
            inner = {f"text_config.{key}": nested.get(key) for key in aliases}
            _single_value({key: value for key, value in (outer | inner).items() if value is not None})

    def _found(self, aliases: tuple[str, ...]) -> dict[str, Any]:
        return {key: self._section[key] for key in aliases if self._section.get(key) is not None}

    def each(self, aliases: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Yield each key that is present with its value, or with each item if the value is a list."""
        for key, value in self._found(aliases).items():
            yield from ((key, item) for item in (value if isinstance(value, list) and value else [value]))

    def first_present(self, aliases: tuple[str, ...]) -> str:
        return next(iter(self._found(aliases)), "")

    def keep_first(self, aliases: tuple[str, ...]) -> None:
        """Replace each list under these keys by its first item."""
        lists = {key: value for key, value in self._found(aliases).items() if isinstance(value, list) and value}
        self._section = {**self._section, **{key: value[0] for key, value in lists.items()}}

    def is_null(self, aliases: tuple[str, ...]) -> bool:
        """Return whether a key is explicitly null. Null can turn a feature off, while a missing key gets a default."""
        return any(self._section.get(key, ...) is None for key in aliases)

    def get_anywhere(self, *aliases: str) -> Any:
        """Return the value of the first alias present, from the language model's section or else from the other."""
        values = (section.get(key) for section in (self._section, self._fallback) for key in aliases)
        return next((value for value in values if value is not None), None)

    def get(self, aliases: tuple[str, ...], default: Any, check: Any = None, *arguments: Any) -> Any:
        """Return the setting's value, validated by `check(key, value, *arguments)`, or `default` if it is missing."""
        found = self._found(aliases)
        if not found:
            return default
        value = _single_value(found)
        if check is not None:
            check(next(iter(found)), value, *arguments)
        return value

    def size(self, meaning: str, *alternatives: tuple[str, ...]) -> int:
        """Return a required size, from the first of `alternatives` that is present. `meaning` names it in the error."""
        for aliases in alternatives:
            if (value := self.get(aliases, None, check_int, 1)) is not None:
                return value
        tried = ", ".join(key for aliases in alternatives for key in aliases)
        raise ValueError(f"it does not give {meaning}; tried {tried}, at the top level and in text_config")


def _single_value(found: Mapping[str, Any]) -> Any:
    """Return the value that these keys share, or raise. A list has a value for each layer, and all must be equal."""
    values = [item for value in found.values() for item in (value if isinstance(value, list) and value else [value])]
    if any(value != values[0] for value in values[1:]):
        remedy = "; pass layer=" if any(isinstance(value, list) for value in found.values()) else ""
        raise ValueError(f"conflicting values: {', '.join(f'{key}={value}' for key, value in found.items())}{remedy}")
    return values[0] if values else None


def _select_layer(section: Mapping[str, Any], layer: int | None) -> Mapping[str, Any]:
    lists = {key: value for key in _BY_LAYER if isinstance(value := section.get(key), list) and value}
    if layer is None:
        return section
    for key, values in lists.items():
        if layer >= len(values):
            raise ValueError(f"{key} has {len(values)} entries, so there is no layer {layer}")
    return {**section, **{key: values[layer] for key, values in lists.items()}}
