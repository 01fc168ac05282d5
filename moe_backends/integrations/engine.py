"""What the plugins for inference engines share. This module imports no engine.

A plugin describes a layer as an `EngineLayer` and its weights as a `StoredFormat`. `runner_for_layer` then returns the
runner that serves the layer, or raises `Unsupported`, in which case the engine runs the layer with its own kernels.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from moe_backends.backend import CanonicalExperts
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.config import DTYPES, MAX_EXPERTS, MAX_TOP_K, Activation
from moe_backends.quantization.formats import Quantization
from moe_backends.runtime.discovery import VARIABLE, select
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ExpertsSpec


class Unsupported(Exception):
    """The plugin cannot run a layer, so the engine keeps it. The message is the reason, and its "it" is the layer."""


class Verdict(NamedTuple):
    """Whether the plugin took a layer. `detail` is the backend and format if it did, and the reason if it did not."""

    taken: bool
    detail: str


@dataclass(frozen=True)
class EngineLayer:
    """The routed experts of one of an engine's MoE layers, on this rank.

    Attributes:
        intermediate_size: The width of this rank's shard of an expert.
        num_physical_experts: The number of expert slots on all ranks together.
        dtype: The dtype of the activations.
        params_dtype: The dtype in which the engine creates unquantized parameters.
        interleaved: Gate and up rows alternate in `gate_up`, rather than forming two halves.
        has_bias: The model declares expert biases.
    """

    hidden_size: int
    intermediate_size: int
    num_local_experts: int
    num_physical_experts: int
    top_k: int
    dtype: torch.dtype
    params_dtype: torch.dtype
    activation: Activation
    interleaved: bool
    has_bias: bool
    device: DeviceLike


@dataclass(frozen=True)
class StoredFormat:
    """How an engine stores a layer's weights once it has loaded them.

    Both mappings are keyed by the suffixes that `ExpertsSpec.tensors` adds to a matrix's name: "" for the values,
    "_scale" and "_zero".

    Attributes:
        parameters: The engine's name for each tensor, without the prefix that names the matrix (vLLM's "w13_").
        repack: For each tensor that is not loaded in the canonical layout, the function that converts it, [E, ...].
        biases: When the engine uses biases in this format: if the model declares them, if the checkpoint contains
            them, or never.
    """

    quantization: Quantization | None
    parameters: Mapping[str, str]
    repack: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    biases: Literal["if declared", "if loaded", "never"] = "if declared"

    def describe(self, dtype: torch.dtype) -> str:
        """Return the format's name for the log, such as "dense bfloat16" or "w4a16 in groups of 128"."""
        if (quantization := self.quantization) is None:
            return f"dense {str(dtype).removeprefix('torch.')}"
        if quantization.name != "w4a16":
            return quantization.name
        return f"w4a16 in groups of {quantization.group_size}" + " with zero points" * quantization.zero_points


def runner_for_layer(layer: EngineLayer, stored: StoredFormat) -> Runner:
    """Return a runner that reads the engine's own parameters, so that the weights need no second copy.

    Raises:
        Unsupported: The engine should run this layer itself.
        BackendError: `MOE_BACKEND` names a backend that cannot run the layer. A named backend never falls back.
    """
    spec, device = _experts_spec(layer, stored), resolve_device(layer.device)
    backend = select([spec], device, None)
    if backend.device_type is None and device.type != "cpu" and not os.environ.get(VARIABLE, "").strip():
        raise Unsupported(
            f"only the slow backend {backend.name} can run it on {device}; set {VARIABLE}={backend.name} to use that"
        )
    runner = runner_for(backend, spec, None, device)
    if not isinstance(runner.experts, CanonicalExperts):
        raise Unsupported(f"backend {backend.name} keeps this format in a layout of its own")
    return runner


def _experts_spec(layer: EngineLayer, stored: StoredFormat) -> ExpertsSpec:
    """Return the spec to select a backend with, or raise `Unsupported` if the layer breaks a limit of all backends."""
    hidden, inner, quantization = layer.hidden_size, layer.intermediate_size, stored.quantization
    experts, top_k = layer.num_local_experts, layer.top_k
    if layer.dtype not in DTYPES or layer.dtype != layer.params_dtype:
        raise Unsupported(
            f"it has {layer.dtype} inputs and {layer.params_dtype} parameters; "
            "they must be both bfloat16, both float16 or both float32"
        )
    if not (0 < experts <= MAX_EXPERTS and top_k <= MAX_TOP_K):
        raise Unsupported(
            f"it has {experts} local experts and top-{top_k}; the limits are {MAX_EXPERTS} and {MAX_TOP_K}"
        )
    if layer.has_bias and stored.biases == "never":
        raise Unsupported("it has biases, which the engine does not load in this format")
    if quantization is not None:
        if layer.interleaved:
            raise Unsupported("its quantized gate and up rows are interleaved")
        group_size = quantization.group_size
        assert isinstance(group_size, int)
        if hidden % group_size or inner % group_size:
            raise Unsupported(f"this rank's {inner} x {hidden} shard does not divide into groups of {group_size}")
    return ExpertsSpec(
        hidden,
        inner,
        experts,
        top_k,
        layer.dtype,
        layer.activation,
        bias=layer.has_bias or stored.biases == "if loaded",
        borrowed=layer.interleaved,
        interleaved=layer.interleaved,
        quantization=quantization,
        local_route_fraction=min(experts / layer.num_physical_experts, 1.0),
    )


def format_layer_ranges(numbers: Sequence[str]) -> str:
    """Return layer numbers, taken from module names, as sorted ranges such as "{0-3,7}". One alone is unchanged."""
    if len(numbers) == 1:
        return numbers[0]
    return "{" + ",".join(layer_ranges(map(int, numbers))) + "}"


def layer_ranges(numbers: Iterable[int]) -> list[str]:
    """Return the runs of consecutive numbers in order, such as ["0-3", "7"]."""
    found = set(numbers)
    starts = sorted(number for number in found if number - 1 not in found)
    ends = sorted(number for number in found if number + 1 not in found)
    return [f"{start}-{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True)]
