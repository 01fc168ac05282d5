"""The static description of a layer that a backend is built from.

Experts are told only the number of local slots, and a router only the number of logical experts, so that neither can
use the wrong count. `routes.py` explains the difference.
"""

import functools
import math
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
        intermediate_size: The width of an expert on this rank. With tensor parallelism it is the width of the shard.
        num_local_experts: The number of slots on this rank, replicas included.
        dtype: The dtype of the input, the output and any weights that are not quantized.
        bias: Both projections have a bias.
        weight_on_input: A route's weight multiplies the expert's input rather than its output.
        borrowed: The weights are dense tensors that belong to the caller, as in `fused_experts`. They never pass
            through `allocate` or `load`, may have any strides, and may be different tensors in each call.
        interleaved: `gate_up` has the gate in its even rows and up in its odd rows, rather than in two halves.
        local_route_fraction: The expected fraction of a call's routes that go to local experts, as a hint for choosing
            tiles. `live_share` is another name for it.
        adapter_rank: The total LoRA rank reserved for all adapters, or 0 for none. A multiple of `ADAPTER_RANK_STEP`.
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
        """The features that a backend must list in its `Capabilities` to be given this spec."""
        dtype = str(self.dtype).removeprefix("torch.")
        flags = _enabled_flags(self, "bias", "weight_on_input", "borrowed", "interleaved")
        lora = ["lora"] if self.adapter_rank else []
        quantization = self.quantization.features if self.quantization else ()
        return frozenset({f"dtype={dtype}", f"activation={self.activation.name}", *flags, *lora, *quantization})

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The sizes of an expert's two weight matrices, before any packing."""
        hidden, inner = self.hidden_size, self.intermediate_size
        return {"gate_up": Matrix(self.activation.parts, inner, hidden), "down": Matrix(1, hidden, inner)}

    @property
    def tensors(self) -> dict[str, Layout]:
        """The shape and dtype of each tensor of one expert. This is the canonical layout.

        A dense matrix is [outputs, inputs], as in `nn.Linear`. `quantization/packing.py` defines the quantized ones.
        """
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

    @property
    def expert_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())

    def adapter_columns(self, name: str) -> int:
        """Return the total LoRA rank of the matrix `name`. Gate and up count separately, as each may have its own A."""
        return self.matrices[name].parts * self.adapter_rank

    @property
    def adapter_tensors(self) -> dict[str, Layout]:
        """The LoRA tensors for all local slots. The core allocates and fills them, and passes them with the weights.

        All adapters are concatenated along the LoRA rank. A column is one unit of that rank: a row of A, a column of B,
        a scale, and an owner, which is the id of the adapter that it belongs to. See `layer/adapter_pool.py`.

        A token's projection gains `b @ (a @ input * scales)`, over the columns that its adapter owns. `input` is taken
        before activation quantization. If an adapter id other than -1 owns no column of gate_up, the token becomes NaN.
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
        """The features that a backend must list in its `Capabilities` for its own router to be used."""
        rule = self.rule
        flags = _enabled_flags(rule, "renormalize", "selection_bias", "score_after_top_k", "force_balanced")
        scale = ["scale"] if rule.scale != 1 else []
        groups = [f"group_score={rule.group_score}"] if rule.num_groups > 1 else []
        return frozenset({f"scoring={rule.scoring}", *flags, *scale, *groups})


def has_slots(name: str) -> bool:
    """Return whether one of `ExpertsSpec.tensors` or `adapter_tensors` has a row for each local slot."""
    return not name.endswith(("_lora_owners", "_lora_scales"))


def router_spec(config: MoEConfig) -> RouterSpec:
    return RouterSpec(config.counts.num_router_columns, config.num_logical_experts, config.top_k, config.router)


def experts_specs(config: MoEConfig) -> list[ExpertsSpec]:
    """Return the spec of the routed experts, followed by that of the shared expert if there is one.

    The shared expert is described as a top-1 layer with one expert, so a backend needs no separate code for it.
    """
    hidden, (activation, shared_activation) = config.hidden_size, config.activations
    quantization, shared_quantization = config.quantizations
    routed = ExpertsSpec(
        config.expert_hidden_size,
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


def _enabled_flags(record: object, *names: str) -> list[str]:
    return [name for name in names if getattr(record, name)]
