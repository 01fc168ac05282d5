"""An adapter as data: the low-rank updates to routed experts, in logical expert order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from moe_backends.base.checks import FLOATS, check_int, check_tensor, check_type
from moe_backends.lora.layouts import Layout

PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True, eq=False)
class Factors:
    """One projection's LoRA factors. They add `scale * b[e] @ a[e]` to expert e's weight [N, K].

    Attributes:
        a, b: [E, rank, K] and [E, N, rank]. A factor that all experts share has a first dimension of 1.
    """

    a: torch.Tensor
    b: torch.Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        for name, tensor in (("a", self.a), ("b", self.b)):
            check_tensor(name, tensor, FLOATS)
        if not (self.a.dim() == self.b.dim() == 3 and self.a.shape[1] == self.b.shape[2] > 0):
            raise ValueError(f"a {list(self.a.shape)} and b {list(self.b.shape)} must be [E, rank, K] and [E, N, rank]")

    @property
    def rank(self) -> int:
        return self.a.shape[1]


@dataclass(frozen=True, eq=False)
class LayerAdapter:
    """The factors of one layer's routed experts.

    Ungated experts have only `up` and `down`. If gate and up have the same tensor object as `a`, it is applied once.

    Attributes:
        name: The MoE block's module name in the model, for messages and for export.
        is_partial: The file skips experts, so the layer may have more than `num_logical_experts`. They get no update.
        order_is_guessed: Gate and up were fused in the file, and it is unknown whether their rows are concatenated
            or interleaved. Concatenation was assumed.
    """

    num_logical_experts: int
    gate: Factors | None = None
    up: Factors | None = None
    down: Factors | None = None
    name: str = "mlp"
    is_partial: bool = False
    order_is_guessed: bool = False

    def __post_init__(self) -> None:
        check_int("num_logical_experts", self.num_logical_experts, 1)
        if not self.projections:
            raise ValueError(f"the adapter for {self.name} needs factors for gate, up or down")
        for name, factors in self.projections.items():
            check_type(name, factors, Factors)
            if not {len(factors.a), len(factors.b)} <= {1, self.num_logical_experts}:
                raise ValueError(
                    f"{self.name}: the factors of {name} are for {len(factors.a)} and {len(factors.b)} experts, "
                    f"and each must be for 1 or {self.num_logical_experts}"
                )

    @property
    def projections(self) -> dict[str, Factors]:
        return {name: factors for name in PROJECTIONS if (factors := getattr(self, name)) is not None}


def factor_names(adapter: LayerAdapter) -> dict[str, tuple[str, str]]:
    """Return names for each projection's A and B. An A that gate and up share has one name."""
    is_tied = adapter.gate is not None and adapter.up is not None and adapter.gate.a is adapter.up.a
    return {
        role: ("gate_up_lora_a" if is_tied and role != "down" else f"{role}_lora_a", f"{role}_lora_b")
        for role in adapter.projections
    }


def named_factors(adapter: LayerAdapter) -> dict[str, torch.Tensor]:
    """Return the adapter's tensors by their `factor_names`."""
    names = factor_names(adapter)
    return {
        name: tensor
        for role, factors in adapter.projections.items()
        for name, tensor in zip(names[role], (factors.a, factors.b), strict=True)
    }


def with_factors(adapter: LayerAdapter, tensors: Mapping[str, torch.Tensor], **changes: Any) -> LayerAdapter:
    """Return `adapter` with other tensors, named as by `named_factors`. `changes` replace more of its fields."""
    for role, (a, b) in factor_names(adapter).items():
        changes[role] = Factors(tensors[a], tensors[b], adapter.projections[role].scale)
    return replace(adapter, **changes)


def outline_of(adapter: LayerAdapter) -> LayerAdapter:
    """Return the adapter's shapes, scales and name without its values: its tensors are on the meta device."""
    shapes = {name: tensor.shape for name, tensor in named_factors(adapter).items()}
    return with_factors(adapter, {name: torch.empty(shape, device="meta") for name, shape in shapes.items()})


class _Layers(Mapping[int, LayerAdapter]):
    def __init__(self, layers: Mapping[int, LayerAdapter]) -> None:
        check_type("layers", layers, Mapping)
        for number, layer in layers.items():
            check_int("each key of layers", number, 0)
            check_type(f"layers[{number}]", layer, LayerAdapter)
        self._layers = dict(sorted(layers.items()))

    def __getitem__(self, number: int) -> LayerAdapter:
        if number not in self._layers:
            known = ", ".join(map(str, self._layers)) or "none"
            raise KeyError(f"the adapter has no expert factors for layer {number!r}; the layers with some are: {known}")
        return self._layers[number]

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return f"<layers {list(self._layers)}>"


@dataclass(frozen=True, eq=False)
class AdapterData:
    """The fields of an `Adapter`, which documents them.

    The writers in `lora.formats` take this class, because `Adapter.save` imports them.
    """

    layers: Mapping[int, LayerAdapter]
    others: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    interleaved: bool | None = None
    gated: bool | None = None
    other_scales: Mapping[str, float] = field(default_factory=dict, repr=False)
    source_config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    layout: Layout | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", _Layers(self.layers))
