"""Converting a model's config.json to a `MoEConfig`."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from moe_backends.base.checks import check_choice, check_int, check_positive, check_type
from moe_backends.base.storage import read_json
from moe_backends.checkpoints import keys as key_names
from moe_backends.checkpoints import values
from moe_backends.checkpoints.families import FAMILIES, UNKNOWN, Family
from moe_backends.checkpoints.files import Location, find_file, locate
from moe_backends.checkpoints.hub import HubOptions as HubOptions
from moe_backends.checkpoints.hub import NotCachedError
from moe_backends.checkpoints.keys import ConfigKeys
from moe_backends.checkpoints.names import count_layers, find_block, layer_number
from moe_backends.checkpoints.schemes import Scheme, find_scheme
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.config import ACTIVATIONS, Activation, MoEConfig, RouterConfig
from moe_backends.quantization.formats import Quantization

_REQUIRED_SIZES = {
    "width": key_names.WIDTH,
    "shared_width": key_names.SHARED_WIDTH,
    "zero_experts": ("zero_expert_num",),
}

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ACTIVATION_NAMES = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "relu2": "relu2", "swigluoai": "swiglu_oai", "situ": "situ",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh",
}  # fmt: skip
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Keys that change the result in ways that a MoEConfig cannot express, unless they are null, false or zero.
_UNSUPPORTED = {
    "mlp_bias": "a bias in the shared expert",
    "use_bias": "a bias in every projection",
    "moe_router_logit_softcapping": "a cap on the router's logits",
}
_CLAMPS = dict.fromkeys([*key_names.LIMITS, *key_names.SHARED_LIMITS], "a clamp for each layer")


class ModelConfig:
    """A model's config.json, read for one decoder `layer`, or for all if that is None. Every error names `path`.

    `layer` may also be a module's name, which is the only way to reach a block for multi-token prediction.
    """

    def __init__(self, model: Location, path: Path, content: Mapping[str, Any], layer: int | str | None) -> None:
        self.model, self.path, self._layer = model, path, layer
        with self._errors_with_path():
            self.keys = ConfigKeys(content, layer_number(layer) if isinstance(layer, str) else layer)
            self.family = _family(self.keys)
            values.check_layer_counts(content)
            values.check_sizes(self.keys)
        if self.family.modalities:  # the first width is that of the text experts
            self.keys.keep_first(key_names.WIDTH)

    @classmethod
    def open(cls, model: Location, layer: int | str | None = None, hub: HubOptions | None = None) -> Self:
        if not isinstance(layer, str | None):
            check_int("layer", layer, 0)
        model = locate(model, hub)
        path = find_file(model, "config.json")
        content = read_json(path)
        if content.get("configuration_files") and path.name == "config.json":
            raise ValueError(
                f"{path}: configuration_files makes transformers choose another config by its own version; "
                "pass that file in place of the folder"
            )
        return cls(model, path, content, layer)

    def check_routing(self) -> None:
        """Raise if the router's settings are invalid, even for transformers' own router."""
        with self._errors_with_path():
            values.check_routing(self.keys, self.family)

    def check_dtype(self) -> None:
        with self._errors_with_path():
            _dtype(self.keys)

    def check_layers(self, files: TensorFiles) -> None:
        """Raise if the config has more decoder layers than the checkpoint."""
        present = count_layers(files)
        key, claimed = min(self.keys.each(key_names.LAYERS), key=lambda item: item[1], default=("", 0))
        if 0 < present < claimed:
            raise ValueError(f"{self.path}: {key} is {claimed}, but {files.listing.name} has only {present} layer(s)")

    @property
    def top_k(self) -> int | None:
        return self.keys.get(key_names.TOP_K, None)

    def scheme(self, *, reads_tensors: bool = True) -> Scheme | None:
        """Return the checkpoint's quantization config, or None if it has none.

        Offline, the cache may not show whether a file of its own holds that config. A caller that `reads_tensors`
        gets an error from the first quantized one. Any other caller gets a warning here.
        """
        settings = self.keys.get_anywhere("quantization_config")
        if isinstance(settings, dict):  # DeepSeek puts expert_dtype outside quantization_config
            settings = {"expert_dtype": self.keys.get_anywhere("expert_dtype"), **settings} if settings else None
        try:
            return find_scheme(self.model, self.path, settings)
        except NotCachedError:
            if settings:
                raise
        if not reads_tensors:
            warnings.warn(
                f"{self.model} is taken to be dense, but it may have a file such as hf_quant_config.json that is not "
                "in the cache; load it once with access to the hub, or pass quantization=",
                stacklevel=4,
            )
        return None

    def layer_config(self, overrides: Mapping[str, Any]) -> MoEConfig:
        """Return the `MoEConfig`. Unless it is overridden, `quantization` is that of a typical routed expert."""
        if "quantization" not in overrides and (scheme := self.scheme(reads_tensors=False)):
            overrides = {**overrides, "quantization": self._expert_quantization(scheme)}
        if not overrides.keys() & {"router", "top_k", "num_logical_experts", "num_zero_experts"}:
            self.check_routing()
        with self._errors_with_path():
            config = MoEConfig(**{**_fields(self.keys, self.family, overrides), **overrides})
        if self.family.caveat and "router" not in overrides:
            warnings.warn(f"{self.path}: {self.family.caveat}", stacklevel=3)
        return config

    def _expert_quantization(self, scheme: Scheme) -> Quantization | None:
        if isinstance(self._layer, str):  # configs leave such blocks dense in many ways, so go by the tensors' names
            block = find_block(TensorFiles(self.model), self._layer, experts_only=True)
            modules = [each for own in (block.stacked, *block.per_expert.values()) for each in own.values()]
            return scheme.common_quantization(m.name for m in modules if m.tensors.keys() - {"weight", "bias"})
        if self._layer is not None:
            return scheme.expert_quantization([self._layer])
        count = self.keys.get_anywhere("num_hidden_layers")  # without a count, layer 3 usually has experts
        return scheme.expert_quantization(range(count) if isinstance(count, int) and count > 0 else [3])

    @contextlib.contextmanager
    def _errors_with_path(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.path}: {error}") from error


def _family(keys: ConfigKeys) -> Family:
    model_type = keys.get_anywhere("model_type")
    if not model_type:
        return UNKNOWN
    unknown = replace(
        UNKNOWN,
        caveat=f"the rules of model_type {model_type!r} are not known, so its routing was read from the keys alone; "
        "check config.router against the model's code, and pass router= to confirm it",
    )
    return FAMILIES.get(str(model_type).removesuffix("_text"), unknown)


def _fields(keys: ConfigKeys, family: Family, overrides: Mapping[str, Any]) -> dict[str, Any]:
    experts = keys.size("the number of experts of an MoE model", key_names.EXPERTS)
    for size, aliases in _REQUIRED_SIZES.items():
        if size in family.needs.split() and not keys.first_present(aliases):
            raise ValueError(f"it does not give the {size.replace('_', ' ')}; tried {', '.join(aliases)}")
    width = keys.size("the width of an expert", key_names.WIDTH, ("intermediate_size",))
    if keys.get(("moe_norm_min",), 0, check_positive) > 1e-9:
        raise ValueError(
            "moe_norm_min asks for a lower bound on the sum of the routing weights, which is not supported"
        )
    for key, meaning in (_UNSUPPORTED | ({} if family.clamps_by_layer else _CLAMPS)).items():
        if any(value) if isinstance(value := keys.get_anywhere(key), list) else value:
            raise ValueError(f"{key} asks for {meaning}, which is not supported")
    keys.get(("zero_expert_type",), None, check_choice, ["identity"])
    shared_experts = keys.get(
        key_names.SHARED_COUNT, 0 if keys.is_null(key_names.SHARED_COUNT) else family.shared_experts, check_int, 0
    )
    shared_width = keys.get(key_names.SHARED_WIDTH, shared_experts * width, check_int, 0)
    return {
        "hidden_size": keys.size("the hidden size", ("hidden_size",)),
        "intermediate_size": width,
        "num_logical_experts": experts,
        "top_k": keys.size("the experts per token", key_names.TOP_K),
        "num_zero_experts": keys.get(("zero_expert_num",), 0, check_int, 0),
        "shared_intermediate_size": shared_width,
        "shared_expert_gate": family.shared_expert_gate and shared_width > 0,
        "router": overrides.get("router") or _router(keys, family),
        **({} if overrides.get("activation") else _activations(keys, family)),
        "expert_bias": family.expert_bias,
        "dtype": overrides.get("dtype") or _dtype(keys),
        **_latent(keys),
    }


def _latent(keys: ConfigKeys) -> dict[str, Any]:
    size, eps = keys.get(key_names.LATENT, None, check_int, 1), None
    if size and keys.get(("latent_moe_use_norm",), False, check_type, bool):
        eps = _required(keys, "rms_norm_eps", "latent_moe_use_norm")
    return {"latent_size": size, "latent_norm_eps": eps}


def _required(keys: ConfigKeys, key: str, cause: str) -> float:
    if (value := keys.get((key,), None, check_positive)) is None:
        raise ValueError(f"{cause} needs {key}, which it does not give")
    return value


def _dtype(keys: ConfigKeys) -> torch.dtype:
    name = keys.get_anywhere("dtype", "torch_dtype") or "bfloat16"
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def _router(keys: ConfigKeys, family: Family) -> RouterConfig:
    router = family.router
    method = keys.get(("topk_method",), None, check_choice, ["greedy", "group_limited_greedy", "noaux_tc"])
    family_method = "noaux_tc" if router.selection_bias else "greedy"
    if method not in (None, family_method) and "topk_method" not in family.reads.split():
        raise ValueError(
            f"topk_method asks for {method!r}, but this model_type's code in transformers always uses "
            f"{family_method!r}; pass router= to choose one"
        )
    if method == "noaux_tc":
        router = replace(router, selection_bias=True, group_score="top2")
    elif method == "group_limited_greedy":
        router = replace(router, group_score="max")
    groups = keys.get(key_names.GROUPS, router.num_groups, check_int, 1) if family.is_grouped(method) else 1
    scoring = keys.get(key_names.SCORING, None, check_choice, _SCORINGS)
    router = replace(
        router,
        scoring=_SCORINGS[scoring] if scoring else router.scoring,
        renormalize=keys.get(
            key_names.RENORMALIZE, router.renormalize and not keys.is_null(key_names.RENORMALIZE), check_type, bool
        ),
        scale=keys.get(key_names.SCALE, router.scale, check_positive),
        num_groups=groups,
        top_groups=keys.get(("topk_group",), router.top_groups, check_int, 1) if groups > 1 else 1,
        selection_bias=keys.get(key_names.SELECTION_BIAS, router.selection_bias, check_type, bool),
        logit_bias=keys.get(("router_bias",), router.logit_bias, check_type, bool),
    )
    settings = {
        "scoring": key_names.SCORING,
        "renormalize": key_names.RENORMALIZE,
        "scale": key_names.SCALE,
        "num_groups": key_names.GROUPS,
    }
    for setting, aliases in settings.items():
        requested, fixed = getattr(router, setting), getattr(family.router, setting)
        if requested != fixed and setting not in family.reads.split():
            raise ValueError(
                f"{keys.first_present(aliases) or aliases[0]} asks for {setting}={requested!r}, but this model_type's "
                f"code in transformers always uses {fixed!r}; pass router= to choose one"
            )
    return router


def _activations(keys: ConfigKeys, family: Family) -> dict[str, str | Activation]:
    activation, found = _activation(keys, family), {}
    for name, aliases in (("activation", key_names.LIMITS), ("shared_activation", key_names.SHARED_LIMITS)):
        limit = keys.get(aliases, None) if family.clamps_by_layer else None
        if limit and activation != "silu":
            raise ValueError(f"{keys.first_present(aliases)} asks for a clamp, which is supported only after silu")
        found[name] = Activation("swiglu_clamp_output", limit) if limit else activation
    return found


def _activation(keys: ConfigKeys, family: Family) -> str | Activation:
    aliases = ("mlp_hidden_act",) if keys.first_present(("mlp_hidden_act",)) else key_names.ACTIVATION
    key = keys.first_present(aliases)
    requested = _ACTIVATION_NAMES.get(keys.get(aliases, None, check_choice, _ACTIVATION_NAMES))
    name = family.activation or requested or "silu"
    if requested not in (None, name, "silu" if name.startswith("swiglu") else name):
        raise ValueError(
            f"{key} asks for {requested}, but this model_type is supported only with {name}; "
            "pass activation= to choose one"
        )
    limit = keys.get(("swiglu_limit",), family.limit) or None
    if limit is not None:
        check_positive("swiglu_limit", limit)
    if name == "situ" and limit is None:
        caps = (_required(keys, f"activation_situ_{cap}", f"{key}={name!r}") for cap in ("linear_beta", "beta"))
        return Activation(name, *caps)
    if limit is not None and (name == "situ" or "limit" not in ACTIVATIONS[name]):
        raise ValueError(
            "it has a swiglu_limit, but families differ on what they clamp; "
            f"say which form applies, such as activation=Activation('swiglu_clamp_input', limit={limit})"
        )
    return Activation(name, limit, keys.get(("swiglu_alpha",), None, check_positive)) if ACTIVATIONS[name] else name
