"""What a layer computes, frozen and validated. The only place that derives expert counts."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import torch

from moe_backends.base.checks import check_choice, check_int, check_positive, check_type
from moe_backends.base.limits import MAX_WIDTH
from moe_backends.quantization.formats import Quantization, simplest

MAX_EXPERTS = 4096
MAX_TOP_K = 64
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
GROUP_SCORES = ("top2", "max")

# Each activation's parameters with their defaults; None marks one that must be given.
ACTIVATIONS: Mapping[str, Mapping[str, float | None]] = {
    "silu": {},
    "gelu": {},
    "gelu_tanh": {},
    "relu2": {},
    "swiglu_clamp_input": {"limit": None},
    "swiglu_clamp_output": {"limit": None},
    "swiglu_oai": {"limit": 7.0, "alpha": 1.702},
    "situ": {"limit": 25.0, "alpha": 4.0},
}


@dataclass(frozen=True)
class Activation:
    """An activation with its parameters. Where the default parameters suffice, its name is accepted in its place.

    `reference.activate` has the formulas. All activations are gated except "relu2".
    """

    name: str
    limit: float | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        defaults = ACTIVATIONS[self.name]
        for parameter in ("limit", "alpha"):
            value = getattr(self, parameter)
            if parameter not in defaults:
                if value is not None:
                    accepting = ", ".join(name for name, known in ACTIVATIONS.items() if parameter in known)
                    raise ValueError(f"activation {self.name!r} takes no {parameter}; these do: {accepting}")
                continue
            value = defaults[parameter] if value is None else value
            if value is None:
                raise ValueError(f"{self.name!r} needs a {parameter}: Activation({self.name!r}, limit=10.0)")
            check_positive(f"the activation's {parameter}", value)
            object.__setattr__(self, parameter, float(value))

    @classmethod
    def of(cls, activation: "str | Activation") -> "Activation":
        return activation if isinstance(activation, Activation) else cls(activation)

    @property
    def parts(self) -> int:
        """The number of projections that feed the activation: 2 for gate and up, or 1 for up alone."""
        return 1 if self.name == "relu2" else 2


@dataclass(frozen=True)
class RouterConfig:
    """How logits become experts and weights. `reference.route` is the definition.

    Attributes:
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        renormalize: Divide a token's weights by their sum.
        scale: A factor on every routed weight, after renormalization. The shared expert is not scaled.
        num_groups, top_groups: Choose only within the best `top_groups` of `num_groups` equal groups.
        selection_bias: A loaded bias per expert affects which experts are chosen, but not their weights.
        group_score: Rank groups by the sum of their two best scores ("top2") or by their best score ("max").
        score_after_top_k: Take the top-k of the logits first, so that a softmax runs over only the chosen experts.
        logit_bias: The router's linear layer has a bias.
        weight_on_input: A routing weight multiplies the expert's input rather than its output.
        force_balanced: Assign tokens to the logical experts round-robin. It is for profiling, and changes the output.
    """

    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    selection_bias: bool = False
    _: KW_ONLY
    group_score: str = "top2"
    score_after_top_k: bool = False
    logit_bias: bool = False
    weight_on_input: bool = False
    force_balanced: bool = False

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, SCORINGS)
        check_choice("group_score", self.group_score, GROUP_SCORES)
        check_positive("scale", self.scale)
        object.__setattr__(self, "scale", float(self.scale))
        check_int("num_groups", self.num_groups, 1, MAX_EXPERTS)
        check_int("top_groups", self.top_groups, 1)
        _check_flags(self)
        if self.top_groups > self.num_groups:
            raise ValueError(f"top_groups={self.top_groups} is more than num_groups={self.num_groups}")
        if self.score_after_top_k and self.num_groups > 1:
            raise ValueError("score_after_top_k needs num_groups=1, because groups are ranked by their scores")

    @property
    def chooses_on_logits(self) -> bool:
        """Whether the top-k is taken on the logits rather than on the scores.

        Scoring is monotonic, so logits are used where possible. That keeps a device's exp() from deciding ties.
        """
        return self.score_after_top_k or not (self.selection_bias or self.num_groups > 1)


@dataclass(frozen=True)
class ExpertCounts:
    """The number of experts of each kind.

    Logical experts are the model's own. Redundant experts are extra replicas of those, for load balancing. Zero experts
    return their input and have no weights.
    """

    num_logical_experts: int
    num_redundant_experts: int = 0
    num_zero_experts: int = 0

    def __post_init__(self) -> None:
        check_int("num_logical_experts", self.num_logical_experts, 1, MAX_EXPERTS)
        for name in ("num_redundant_experts", "num_zero_experts"):
            extra = getattr(self, name)
            check_int(name, extra, 0)
            total = self.num_logical_experts + extra
            check_int(f"num_logical_experts + {name}", total, 1, MAX_EXPERTS)

    @property
    def num_physical_experts(self) -> int:
        """The number of slots that hold weights, over all ranks."""
        return self.num_logical_experts + self.num_redundant_experts

    @property
    def num_router_columns(self) -> int:
        """The width of the router's logits. Redundant experts do not add to it."""
        return self.num_logical_experts + self.num_zero_experts

    @classmethod
    def from_engine(cls, config: object) -> "ExpertCounts":
        """Resolve the counts from an engine's MoE config, whose `num_experts` counts physical slots.

        Its `num_logical_experts` is used if it has one. Otherwise that is the physical count minus the
        redundant experts and the shared experts that the engine has fused in among the routed ones.
        """
        logical = _engine_count(config, "num_logical_experts")
        physical = _engine_count(config, "num_physical_experts", "global_num_experts", "num_experts")
        redundant = _engine_count(
            config, "num_redundant_experts", "global_redundant_expert_num", "ep_num_redundant_experts"
        )
        fused = _engine_count(config, "num_fused_shared_experts") or 0
        zero = _engine_count(config, "num_zero_experts", "zero_expert_num") or 0
        if logical is None:
            if physical is None:
                raise ValueError(
                    f"{type(config).__name__} has no expert count: tried num_logical_experts, "
                    "num_physical_experts, global_num_experts and num_experts"
                )
            logical = physical - (redundant or 0) - fused
            check_int(f"{physical} physical minus {redundant or 0} redundant and {fused} shared experts", logical, 1)
        if redundant is None:
            redundant = 0 if physical is None else physical - fused - logical
            check_int(f"{physical} physical minus {logical} logical and {fused} shared experts", redundant, 0)
        return cls(logical, redundant, zero)


@dataclass(frozen=True)
class MoEConfig:
    """One MoE layer.

    Attributes:
        hidden_size: The width of a token, H.
        intermediate_size: The width of one expert, I.
        num_logical_experts: The model's routed experts, E.
        top_k: Experts per token, K.
        num_redundant_experts: Extra slots for replicas of logical experts.
        num_zero_experts: Identity experts. Their ids follow the E real ones.
        shared_intermediate_size: The summed width of the shared experts; 0 for none.
        activation: A name or an `Activation`, for both routed and shared experts.
        shared_activation: The shared expert's activation, if it differs.
        expert_bias: Both projections of the routed experts have a bias.
        quantization: A format's name or a `Quantization`; None for dense weights.
        shared_quantization: The same for the shared expert, or "same" to follow `quantization`.
        dtype: The dtype of dense weights, input and output. Routing and sums are always float32.
        shared_expert_gate: The shared output is multiplied by the sigmoid of a learned gate per token.
        latent_size: The width L at which the routed experts work, between a projection down from H and one back up.
            The router and the shared expert keep the full width. None for no projections.
        latent_norm_eps: The epsilon of an RMS norm of the routed experts' sum, before it is projected up. None for no
            norm.
    """

    hidden_size: int
    intermediate_size: int
    num_logical_experts: int
    top_k: int
    _: KW_ONLY
    num_redundant_experts: int = 0
    num_zero_experts: int = 0
    shared_intermediate_size: int = 0
    router: RouterConfig = field(default_factory=RouterConfig)
    activation: str | Activation = "silu"
    expert_bias: bool = False
    quantization: str | Quantization | None = None
    dtype: torch.dtype = torch.bfloat16
    shared_expert_gate: bool = False
    shared_quantization: str | Quantization | None = "same"
    shared_activation: str | Activation | None = None
    latent_size: int | None = None
    latent_norm_eps: float | None = None

    def __post_init__(self) -> None:
        check_int("hidden_size", self.hidden_size, 1, MAX_WIDTH)
        check_int("intermediate_size", self.intermediate_size, 1, MAX_WIDTH)
        check_int("shared_intermediate_size", self.shared_intermediate_size, 0, MAX_WIDTH)
        check_int("top_k", self.top_k, 1, MAX_TOP_K)
        check_type("router", self.router, RouterConfig)
        check_choice("dtype", self.dtype, DTYPES)
        _check_flags(self)
        # Normalize the fields that have several spellings, so that equivalent configs compare equal.
        routed, shared = (each if ACTIVATIONS[each.name] else each.name for each in self.activations)
        object.__setattr__(self, "activation", routed)
        object.__setattr__(self, "shared_activation", None if shared == routed else shared)
        object.__setattr__(self, "quantization", simplest(self.quantization))
        if self.shared_quantization != "same":
            object.__setattr__(self, "shared_quantization", simplest(self.shared_quantization))
        if self.shared_expert_gate and not self.shared_intermediate_size:
            raise ValueError("shared_expert_gate needs a shared expert: set shared_intermediate_size")
        columns = self.counts.num_router_columns
        if self.top_k > columns:
            raise ValueError(f"top_k={self.top_k} is more than the {columns} experts to choose from")
        if self.router.force_balanced and self.top_k > self.num_logical_experts:
            raise ValueError(f"force_balanced needs top_k <= num_logical_experts={self.num_logical_experts}")
        if self.router.num_groups > 1:
            self._check_groups()
        self._check_latent()

    def _check_latent(self) -> None:
        if self.latent_size is not None:
            check_int("latent_size", self.latent_size, 1, MAX_WIDTH)
            if self.num_zero_experts:
                raise ValueError("num_zero_experts needs latent_size=None, because they return the layer's input")
        if self.latent_norm_eps is not None:
            check_positive("latent_norm_eps", self.latent_norm_eps)
            if self.latent_size is None:
                raise ValueError("latent_norm_eps needs experts at a latent width: set latent_size")

    @property
    def expert_hidden_size(self) -> int:
        """The width of a routed expert's input and output."""
        return self.latent_size or self.hidden_size

    def _check_groups(self) -> None:
        router = self.router
        size, remainder = divmod(self.num_logical_experts, router.num_groups)
        if self.num_zero_experts:
            raise ValueError("num_zero_experts needs num_groups=1, because zero experts belong to no group")
        if remainder:
            raise ValueError(
                f"num_groups={router.num_groups} does not divide num_logical_experts={self.num_logical_experts}"
            )
        if self.top_k > router.top_groups * size:
            raise ValueError(f"top_k={self.top_k} is more than top_groups={router.top_groups} groups of {size}")
        if size < 2 and router.group_score == "top2":
            raise ValueError('group_score="top2" needs two experts in a group: lower num_groups or use "max"')

    @property
    def counts(self) -> ExpertCounts:
        return ExpertCounts(self.num_logical_experts, self.num_redundant_experts, self.num_zero_experts)

    @property
    def activations(self) -> tuple[Activation, Activation]:
        """The activations of the routed experts and of the shared expert."""
        shared = self.activation if self.shared_activation is None else self.shared_activation
        return Activation.of(self.activation), Activation.of(shared)

    @property
    def quantizations(self) -> tuple[Quantization | None, Quantization | None]:
        """The quantizations of the routed experts and of the shared expert."""
        shared = self.quantization if self.shared_quantization == "same" else self.shared_quantization
        return Quantization.of(self.quantization), Quantization.of(shared)

    @property
    def num_physical_experts(self) -> int:
        return self.counts.num_physical_experts

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        layer: int | str | None = None,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **overrides: Any,
    ) -> "MoEConfig":
        """Read the config.json of a folder or a hub id. `overrides` replace fields of the result.

        `layer` is the number of a decoder layer or the name of a block, and is needed only if the model's layers
        differ. The arguments from `revision` on are as in transformers.
        """
        from moe_backends.checkpoints.model_config import HubOptions, ModelConfig

        hub = HubOptions(revision, token, cache_dir, local_files_only)
        return ModelConfig.open(model, layer, hub).layer_config(overrides)


def _check_flags(config: "MoEConfig | RouterConfig") -> None:
    for flag in fields(config):
        if flag.type is bool:
            check_type(flag.name, getattr(config, flag.name), bool)


def _engine_count(config: object, *names: str) -> int | None:
    """Return the value of the first of `names` that `config` has as an attribute or a key, or None."""
    for name in names:
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if value is not None:
            check_int(name, value, 0)
            return int(value)
    return None
