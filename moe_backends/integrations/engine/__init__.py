"""What the plugins for inference engines share. This package imports no engine.

A plugin describes a layer as an `EngineLayer` and its weights as a `StoredFormat`. `runner_for_layer` then returns the
runner that serves the layer, or raises `Unsupported`, in which case the engine runs the layer with its own kernels.
`weights.py` gives that runner the engine's parameters, and `report.py` logs the outcome.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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

    @classmethod
    def taking(cls, stored: "StoredFormat", runner: Runner) -> "Verdict":
        return cls(True, f"backend {runner.backend.name}, {stored.describe(runner.spec.dtype)}")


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
    "_scale", "_zero", "_global" and "_input_scale".

    Attributes:
        parameters: The engine's name for each tensor, without the prefix that names the matrix (vLLM's "w13_").
        repack: For each tensor that is not loaded in the canonical layout, the function that converts it, [E, ...].
        biases: When the engine uses biases in this format: if the model declares them, if the checkpoint contains
            them, or never.
        per_tensor: There is one scale for each projection. It is repeated for every row, which requantizes nothing.
        deinterleaves: Gate and up rows are loaded interleaved, and are sorted into two halves after loading.
        pads_to: The loader pads a shard's width with zeros, to a multiple of this.
    """

    quantization: Quantization | None
    parameters: Mapping[str, str]
    repack: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    biases: Literal["if declared", "if loaded", "never"] = "if declared"
    per_tensor: bool = False
    deinterleaves: bool = False
    pads_to: int = 1

    def describe(self, dtype: torch.dtype) -> str:
        """Return the format's name for the log, such as "dense bfloat16" or "w4a16 in groups of 128"."""
        if (quantization := self.quantization) is None:
            return f"dense {str(dtype).removeprefix('torch.')}"
        if quantization.name not in ("w4a16", "w8a16"):
            return quantization.name
        groups = "by channel" if quantization.group_size == "channel" else f"in groups of {quantization.group_size}"
        return f"{quantization.name} {groups}" + " with zero points" * quantization.zero_points


def is_switched_on(variable: str, logger: logging.Logger) -> bool:
    """Return whether a plugin's environment variable is 1. A value other than that, 0 or nothing gets a warning."""
    setting = os.environ.get(variable, "").strip()
    if setting not in ("", "0", "1"):
        logger.warning("moe_backends is off: %s is %r, and only 1 switches it on", variable, setting)
    return setting == "1"


def refuse_any(conflicts: Mapping[str, object]) -> None:
    """Raise `Unsupported` with every reason whose value is true."""
    if reasons := [reason for reason, applies in conflicts.items() if applies]:
        raise Unsupported("; ".join(reasons))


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


def with_top_k(runner: Runner, top_k: int) -> Runner:
    """Return a runner for `top_k` routes per token. A model's own router may differ from the layer's top-k."""
    return runner if top_k == runner.spec.top_k else _with_other_top_k(runner, top_k)


@functools.cache
def _with_other_top_k(runner: Runner, top_k: int) -> Runner:
    return runner_for(runner.backend, replace(runner.spec, top_k=top_k), None, runner.device)


def _experts_spec(layer: EngineLayer, stored: StoredFormat) -> ExpertsSpec:
    """Return the spec to select a backend with, or raise `Unsupported` if the layer breaks a limit of all backends."""
    hidden, quantization = layer.hidden_size, stored.quantization
    inner = layer.intermediate_size + -layer.intermediate_size % stored.pads_to
    interleaved = layer.interleaved and not stored.deinterleaves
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
        if interleaved:
            raise Unsupported("its quantized gate and up rows are interleaved")
        group_size = quantization.group_size
        if isinstance(group_size, int) and (hidden % group_size or inner % group_size):
            raise Unsupported(f"this rank's {inner} x {hidden} shard does not divide into groups of {group_size}")
    return ExpertsSpec(
        hidden,
        inner,
        experts,
        top_k,
        layer.dtype,
        layer.activation,
        bias=layer.has_bias or stored.biases == "if loaded",
        borrowed=interleaved,
        interleaved=interleaved,
        quantization=quantization,
        local_route_fraction=min(experts / layer.num_physical_experts, 1.0),
    )
