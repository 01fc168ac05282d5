"""A model's config.json as a `MoEConfig`, under the key spellings that the families use."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from moe_backends.checkpoints.families import FAMILIES, UNKNOWN, Family
from moe_backends.checkpoints.files import find_file, read_json
from moe_backends.checkpoints.schemes import Scheme, find_scheme
from moe_backends.checks import check_choice, check_int, check_positive, check_type
from moe_backends.config import ACTIVATIONS, Activation, MoEConfig, RouterConfig

# The spellings of each setting. Where several are present they must agree.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "top_k_experts",
    "num_experts_per_token",
    "experts_per_token",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "share_expert_dim",
)
_SCALE = ("routed_scaling_factor", "route_scale", "router_scaling_factor", "moe_router_scaling_factor")
_RENORMALIZE = ("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight")
_GROUPS = ("n_group", "num_expert_group")
_SELECTION_BIAS = ("use_expert_bias", "use_routing_bias", "moe_router_enable_expert_bias", "use_moe_router_bias")
_SCORING = ("scoring_func", "score_func", "score_function", "moe_router_activation_func", "moe_router_activation")
_ACTIVATION = ("hidden_activation", "hidden_act")
_NEEDED = {"width": _WIDTH, "shared_width": _SHARED_WIDTH, "zero_experts": ("zero_expert_num",)}

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ACTIVATION_NAMES = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "relu2": "relu2", "swigluoai": "swiglu_oai",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh",
}  # fmt: skip
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Keys that change the result in ways that a MoEConfig cannot hold, unless they are null, false or zero.
_INEXPRESSIBLE = {
    "moe_latent_size": "experts in a latent width",
    "mlp_bias": "a bias in the shared expert",
    "use_bias": "a bias in every projection",
    "swiglu_limits": "a clamp for each layer",
    "swiglu_limits_shared": "a clamp for each layer",
    "expert_swiglu_limit_list": "a clamp for each layer",
    "share_expert_swiglu_limit_list": "a clamp for each layer",
    "moe_router_logit_softcapping": "a cap on the router's logits",
}


class ModelConfig:
    """A model's config.json. Every error names the file."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.model, self.path = model, find_file(model, "config.json")
        content = read_json(self.path)
        with self._naming_the_file():
            self._keys = _Keys(content)
            self.family = _family(self._keys)

    def scheme(self) -> Scheme | None:
        settings = self._keys.either("quantization_config")
        if isinstance(settings, dict):  # DeepSeek keeps this one outside
            settings = {"expert_dtype": self._keys.either("expert_dtype"), **settings} if settings else None
        return find_scheme(self.model, self.path, settings)

    def layer_config(self, overrides: Mapping[str, Any]) -> MoEConfig:
        """Unless overridden, `quantization` is what the description gives a typical routed expert."""
        if "quantization" not in overrides and (scheme := self.scheme()):
            overrides = {**overrides, "quantization": scheme.typical()}
        with self._naming_the_file():
            config = MoEConfig(**{**_fields(self._keys, self.family, overrides), **overrides})
        if self.family.caveat and "router" not in overrides:
            warnings.warn(f"{self.path}: {self.family.caveat}", stacklevel=3)
        return config

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path}: {error}") from error


class _Keys:
    """The language model's section: `text_config` if that has the experts, else the top level."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        nested: Mapping[str, Any] = content.get("text_config") or {}
        check_type("text_config", nested, dict)
        has_experts = any(nested.get(key) is not None for key in _EXPERTS)
        self._own, self._other = (nested, content) if has_experts else (content, nested)
        for spellings in (_EXPERTS, _TOP_K):
            outer = {key: content.get(key) for key in spellings}
            inner = {f"text_config.{key}": nested.get(key) for key in spellings}
            _agreed({key: value for key, value in (outer | inner).items() if value is not None})

    def _found(self, spellings: tuple[str, ...]) -> dict[str, Any]:
        return {key: self._own[key] for key in spellings if self._own.get(key) is not None}

    def spelling(self, spellings: tuple[str, ...]) -> str:
        return next(iter(self._found(spellings)), "")

    def is_null(self, spellings: tuple[str, ...]) -> bool:
        """Where null means off, it differs from a key left out."""
        return any(self._own.get(key, ...) is None for key in spellings)

    def either(self, *spellings: str) -> Any:
        """The first spelling present, in this section or else in the other one."""
        values = (section.get(key) for section in (self._own, self._other) for key in spellings)
        return next((value for value in values if value is not None), None)

    def get(self, spellings: tuple[str, ...], default: Any, check: Any = None, *arguments: Any) -> Any:
        """The agreed value, after `check(key, value, *arguments)`."""
        found = self._found(spellings)
        if not found:
            return default
        value = _agreed(found)
        if check is not None:
            check(next(iter(found)), value, *arguments)
        return value

    def size(self, meaning: str, *alternatives: tuple[str, ...]) -> int:
        """A required size, from the first of `alternatives` that has one."""
        for spellings in alternatives:
            if (value := self.get(spellings, None, check_int, 1)) is not None:
                return value
        tried = ", ".join(key for spellings in alternatives for key in spellings)
        raise ValueError(f"it does not give {meaning}; tried {tried}, at the top level and in text_config")


def _agreed(found: Mapping[str, Any]) -> Any:
    """The one value of these keys. A list has a value for each layer, and those must agree too."""
    values = [item for value in found.values() for item in (value if isinstance(value, list) and value else [value])]
    if any(value != values[0] for value in values[1:]):
        raise ValueError(f"conflicting values: {', '.join(f'{key}={value}' for key, value in found.items())}")
    return values[0] if values else None


def _family(keys: _Keys) -> Family:
    model_type = keys.either("model_type")
    if not model_type:
        return UNKNOWN
    unknown = replace(
        UNKNOWN,
        caveat=f"the rules of model_type {model_type!r} are not known, so its routing was read from the keys alone; "
        "check config.router against the model's code, and pass router= to settle it",
    )
    return FAMILIES.get(str(model_type).removesuffix("_text"), unknown)


def _fields(keys: _Keys, family: Family, overrides: Mapping[str, Any]) -> dict[str, Any]:
    experts = keys.size("the number of experts of an MoE model", _EXPERTS)
    for size, spellings in _NEEDED.items():
        if size in family.needs.split() and not keys.spelling(spellings):
            raise ValueError(f"it does not give the {size.replace('_', ' ')}; tried {', '.join(spellings)}")
    width = keys.size("the width of an expert", _WIDTH, ("intermediate_size",))
    if keys.get(("moe_norm_min",), 0, check_positive) > 1e-9:
        raise ValueError("moe_norm_min asks for a floor under the sum of the weights, which is not supported")
    for key, meaning in _INEXPRESSIBLE.items():
        if any(value) if isinstance(value := keys.either(key), list) else value:
            raise ValueError(f"{key} asks for {meaning}, which is not supported")
    keys.get(("zero_expert_type",), None, check_choice, ["identity"])
    shared_experts = keys.get(_SHARED_COUNT, 0 if keys.is_null(_SHARED_COUNT) else family.shared_experts, check_int, 0)
    shared_width = keys.get(_SHARED_WIDTH, shared_experts * width, check_int, 0)
    return {
        "hidden_size": keys.size("the hidden size", ("hidden_size",)),
        "intermediate_size": width,
        "num_logical_experts": experts,
        "top_k": keys.size("the experts per token", _TOP_K),
        "num_zero_experts": keys.get(("zero_expert_num",), 0, check_int, 0),
        "shared_intermediate_size": shared_width,
        "shared_expert_gate": family.shared_expert_gate and shared_width > 0,
        "router": overrides.get("router") or _router(keys, family),
        "activation": overrides.get("activation") or _activation(keys, family),
        "expert_bias": family.expert_bias,
        "dtype": overrides.get("dtype") or _dtype(keys),
    }


def _dtype(keys: _Keys) -> torch.dtype:
    name = keys.either("dtype", "torch_dtype") or "bfloat16"
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def _router(keys: _Keys, family: Family) -> RouterConfig:
    router = family.router
    method = keys.get(("topk_method",), None, check_choice, ["greedy", "group_limited_greedy", "noaux_tc"])
    own_method = "noaux_tc" if router.selection_bias else "greedy"
    if method not in (None, own_method) and "topk_method" not in family.reads.split():
        raise ValueError(
            f"topk_method asks for {method!r}, but this model_type's code in transformers always uses "
            f"{own_method!r}; pass router= to say which holds"
        )
    if method == "noaux_tc":
        router = replace(router, selection_bias=True, group_score="top2")
    elif method == "group_limited_greedy":
        router = replace(router, group_score="max")
    grouped = method != "greedy" if method and "topk_method" in family.reads.split() else family.grouped
    groups = keys.get(_GROUPS, router.num_groups, check_int, 1) if grouped else 1
    scoring = keys.get(_SCORING, None, check_choice, _SCORINGS)
    router = replace(
        router,
        scoring=_SCORINGS[scoring] if scoring else router.scoring,
        renormalize=keys.get(_RENORMALIZE, router.renormalize and not keys.is_null(_RENORMALIZE), check_type, bool),
        scale=keys.get(_SCALE, router.scale, check_positive),
        num_groups=groups,
        top_groups=keys.get(("topk_group",), router.top_groups, check_int, 1) if groups > 1 else 1,
        selection_bias=keys.get(_SELECTION_BIAS, router.selection_bias, check_type, bool),
        logit_bias=keys.get(("router_bias",), router.logit_bias, check_type, bool),
    )
    settings = {"scoring": _SCORING, "renormalize": _RENORMALIZE, "scale": _SCALE, "num_groups": _GROUPS}
    for setting, spellings in settings.items():
        asked, kept = getattr(router, setting), getattr(family.router, setting)
        if asked != kept and setting not in family.reads.split():
            raise ValueError(
                f"{keys.spelling(spellings) or spellings[0]} asks for {setting}={asked!r}, but this model_type's "
                f"code in transformers always uses {kept!r}; pass router= to say which holds"
            )
    return router


def _activation(keys: _Keys, family: Family) -> str | Activation:
    spellings = ("mlp_hidden_act",) if keys.spelling(("mlp_hidden_act",)) else _ACTIVATION
    key = keys.spelling(spellings)
    asked = _ACTIVATION_NAMES.get(keys.get(spellings, None, check_choice, _ACTIVATION_NAMES))
    name = family.activation or asked or "silu"
    if asked not in (None, name, "silu" if name.startswith("swiglu") else name):
        raise ValueError(
            f"{key} asks for {asked}, but this model_type is supported only with {name}; "
            "pass activation= to say which holds"
        )
    limit = keys.get(("swiglu_limit",), family.limit) or None
    if limit is not None and "limit" not in ACTIVATIONS[name]:
        raise ValueError(
            "it has a swiglu_limit, but families differ on what they clamp; "
            f"say which form applies, such as activation=Activation('swiglu_clamp_input', limit={limit})"
        )
    return Activation(name, limit, keys.get(("swiglu_alpha",), None)) if ACTIVATIONS[name] else name
