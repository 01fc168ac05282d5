"""Everything static that a backend is told: experts see only the local count, a router only the logical one."""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from moe_backends.config import Activation, MoEConfig, RouterConfig
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Layout, Matrix, layouts

ADAPTER_RANK_STEP, MAX_ADAPTER_RANK = 32, 4096

_T = TypeVar("_T", bound=type)


def _accepting_live_share(cls: _T) -> _T:
    """Let the constructor, and so `dataclasses.replace`, take `local_route_fraction` by its name in release 0.1.0."""
    init = cls.__init__  # type: ignore[misc]

    @functools.wraps(init)
    def renaming(self: object, *arguments: Any, **keywords: Any) -> None:
        if "live_share" in keywords:
            keywords["local_route_fraction"] = keywords.pop("live_share")
        init(self, *arguments, **keywords)

    cls.__init__ = renaming  # type: ignore[misc]
    return cls


@_accepting_live_share
@dataclass(frozen=True)
class ExpertsSpec:
    """The experts on one rank.

    Attributes:
        weight_on_input: A route's weight multiplies the expert's input rather than its output.
        borrowed: The weights are the caller's own dense tensors, with any strides, and may differ each call.
        interleaved: Gate rows are the even rows of `gate_up` and up rows the odd, rather than two halves.
        local_route_fraction: The expected fraction of a call's routes that go to local experts, as a hint for choosing
            tiles. `live_share` is another name for it.
        adapter_rank: The summed rank of the adapters that there is room for, a multiple of `ADAPTER_RANK_STEP`.
    """

    hidden_size: int
    intermediate_size: int
    num_local_experts: int
    top_k: int
    dtype: torch.dtype
    activation: Activation
    bias: bool = False
    weight_on_input: bool = False
    borrowed: bool = False
    interleaved: bool = False
    quantization: Quantization | None = None
    local_route_fraction: float = 1.0
    adapter_rank: int = 0

    @property
    def live_share(self) -> float:
        return self.local_route_fraction

    @property
    def features(self) -> frozenset[str]:
        """What a backend must name in its `Capabilities` to be given this spec."""
        dtype = str(self.dtype).removeprefix("torch.")
        flags = _set_flags(self, "bias", "weight_on_input", "borrowed", "interleaved") + ["lora"] * bool(
            self.adapter_rank
        )
        packing = self.quantization.features if self.quantization else ()
        return frozenset({f"dtype={dtype}", f"activation={self.activation.name}", *flags, *packing})

    @property
    def matrices(self) -> dict[str, Matrix]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return {"gate_up": Matrix(self.activation.parts, inner, hidden), "down": Matrix(1, hidden, inner)}

    @property
    def tensors(self) -> dict[str, Layout]:
        """One expert's tensors in the canonical layout: dense rows, or as `quantization.packing` says."""
        tensors = {}
        for name, matrix in self.matrices.items():
            rows = matrix.parts * matrix.width
            if self.quantization is None:
                tensors[name] = Layout((rows, matrix.depth), self.dtype)
            else:
                tensors |= {name + suffix: layout for suffix, layout in layouts(self.quantization, matrix).items()}
                if self.quantization.static_activations:
                    tensors[f"{name}_input_scale"] = Layout((), torch.float32)
            if self.bias:
                tensors[f"{name}_bias"] = Layout((rows,), self.dtype)
        return tensors

    def adapter_columns(self, name: str) -> int:
        """Gate and up may each have an A of their own."""
        return self.matrices[name].parts * self.adapter_rank

    @property
    def adapter_tensors(self) -> dict[str, Layout]:
        """Whole tensors that the core makes and fills, and that join the weights of a call. See `lora.pool`.

        A token's product gains `b @ (a @ input * scales)`, over the columns whose owner is its adapter. The input is as
        it was before a format rounds it. An adapter that owns no column of gate_up makes the token NaN.
        """
        tensors = {}
        for name, (parts, width, depth) in self.matrices.items():
            columns, slots = self.adapter_columns(name), self.num_local_experts
            tensors[f"{name}_lora_a"] = Layout((slots, columns, depth), self.dtype)
            tensors[f"{name}_lora_b"] = Layout((slots, parts * width, columns), self.dtype)
            tensors[f"{name}_lora_owners"] = Layout((columns,), torch.int32)
            tensors[f"{name}_lora_scales"] = Layout((columns,), torch.float32)
        return tensors


@dataclass(frozen=True)
class RouterSpec:
    """A router over `num_columns` logits: the logical experts, then the zero experts."""

    num_columns: int
    num_logical_experts: int
    top_k: int
    rule: RouterConfig

    @property
    def features(self) -> frozenset[str]:
        """What a backend must name in its `Capabilities` to route for this spec."""
        rule = self.rule
        flags = _set_flags(rule, "renormalize", "selection_bias", "score_after_top_k", "force_balanced")
        scale = ["scale"] if rule.scale != 1 else []
        groups = [f"group_score={rule.group_score}"] if rule.num_groups > 1 else []
        return frozenset({f"scoring={rule.scoring}", *flags, *scale, *groups})


def router_spec(config: MoEConfig) -> RouterSpec:
    return RouterSpec(config.counts.num_router_columns, config.num_logical_experts, config.top_k, config.router)


def experts_specs(config: MoEConfig) -> list[ExpertsSpec]:
    """The routed experts, then the shared expert if there is one: a set of one that every token visits."""
    hidden, (activation, shared_activation) = config.hidden_size, config.activations
    quantization, shared_quantization = config.quantizations
    routed = ExpertsSpec(
        hidden,
        config.intermediate_size,
        config.num_physical_experts,
        config.top_k,
        config.dtype,
        activation,
        bias=config.expert_bias,
        weight_on_input=config.router.weight_on_input,
        quantization=quantization,
    )
    if not config.shared_intermediate_size:
        return [routed]
    width = config.shared_intermediate_size
    return [routed, ExpertsSpec(hidden, width, 1, 1, config.dtype, shared_activation, quantization=shared_quantization)]


def _set_flags(record: object, *names: str) -> list[str]:
    return [name for name in names if getattr(record, name)]
