"""Choosing the `quant_method` of a checkpoint that is to be written, and building its quantization config."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from moe_backends.checkpoints import encoders
from moe_backends.checkpoints.names import Block, module_pattern
from moe_backends.checkpoints.schemes import OWN_METHOD, OWN_VERSION
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import QuantArgs, Quantization
from moe_backends.specs import ExpertsSpec


class QuantizedPart(NamedTuple):
    """The routed experts or the shared expert of one decoder layer. `names` are those of its block's tensors."""

    layer: int
    is_shared: bool
    spec: ExpertsSpec
    names: Block

    @property
    def quantization(self) -> Quantization:
        assert self.spec.quantization is not None
        return self.spec.quantization


class _Storage(NamedTuple):
    """A format's encoder, and its name in compressed-tensors."""

    encode: encoders.Encoder
    name: str


_STORAGE = {
    **dict.fromkeys(["w8a16", "w4a16", "w4a8"], _Storage(encoders.pack_quantized, "pack-quantized")),
    **dict.fromkeys(["fp8-block", "w8a8-fp8"], _Storage(encoders.float_scaled, "float-quantized")),
    **dict.fromkeys(["mxfp4", "w4a4-mxfp4"], _Storage(encoders.microscaled, "mxfp4-pack-quantized")),
    **dict.fromkeys(["nvfp4", "w4a4-nvfp4"], _Storage(encoders.nvfp4, "nvfp4-pack-quantized")),
    "w8a8-int8": _Storage(encoders.float_scaled, "int-quantized"),
    "mxfp8": _Storage(encoders.microscaled, "mxfp8-quantized"),
}


def choose_method(parts: Sequence[QuantizedPart], has_dense_experts: bool) -> tuple[str, str]:
    """Return the `quant_method`, and if it is `OWN_METHOD` the reason why no other will do."""
    if not has_dense_experts and all(map(_is_gpt_oss, parts)):
        return "mxfp4", ""
    if reason := next(filter(None, map(_obstacle, parts)), ""):
        return OWN_METHOD, reason
    return "fp8" if all(part.quantization.name == "fp8-block" for part in parts) else "compressed-tensors", ""


def encoder_for(method: str, quantization: Quantization) -> encoders.Encoder:
    if method == "fp8":
        return functools.partial(encoders.float_scaled, scale_key="weight_scale_inv")
    return encoders.gpt_oss if method == "mxfp4" else _STORAGE[quantization.name].encode


def quantization_config(method: str, parts: Sequence[QuantizedPart], dense: list[str]) -> dict[str, Any]:
    """Return the `quantization_config` of config.json. `dense` names the modules whose weights are not quantized."""
    settings: dict[str, Any] = {"modules_to_not_convert": dense}
    if method == "fp8":
        settings |= {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    elif method == OWN_METHOD:
        settings = {"version": OWN_VERSION, "config_groups": _groups(parts, _own_group), "ignore": dense}
    elif method == "compressed-tensors":
        groups = _groups(parts, _compressed_tensors_group)
        formats = {group["format"] for group in groups.values()}
        storage = formats.pop() if len(formats) == 1 else "mixed-precision"
        settings = {"format": storage, "quantization_status": "compressed", "config_groups": groups, "ignore": dense}
    return {"quant_method": method, **settings}


def _is_gpt_oss(part: QuantizedPart) -> bool:
    spec = part.spec
    is_aligned = not (spec.hidden_size % 32 or spec.intermediate_size % 32)
    return part.quantization.name == "mxfp4" and spec.bias and spec.activation.name == "swiglu_oai" and is_aligned


def _obstacle(part: QuantizedPart) -> str:
    """Return why transformers or vLLM would compute wrong results from this part without an error, or ""."""
    quantization, spec = part.quantization, part.spec
    if quantization.format.weights.scale == "e4m3":
        return "vLLM would apply the gate's nvfp4 global scale to up as well, and transformers would apply none"
    if quantization.group_index:
        return "other readers would ignore the group index of these experts"
    if spec.bias:
        return "other readers have no place for the biases of these quantized experts"
    group = quantization.group_size
    if isinstance(group, int):
        if any(size > group and size % group for size in (spec.hidden_size, spec.intermediate_size)):
            return f"the experts' sizes are not multiples of {group}, so other readers would infer another group size"
        is_fused = part.is_shared and "gate_up" in part.names.shared
        if is_fused and spec.intermediate_size % quantization.format.weights.group_rows:
            return "a block of scales would span both gate and up in the shared expert's fused matrix"
    return ""


def _groups(parts: Sequence[QuantizedPart], describe: Callable[[Quantization], dict[str, Any]]) -> dict[str, Any]:
    """Return one config group for each format.

    transformers decodes all routed experts by the first group. With the widest format first, and zero points before
    none, it raises on the other groups' tensors. In the opposite order it would give wrong values with no error.
    """
    layers: dict[Quantization, dict[bool, list[int]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        layers[part.quantization][part.is_shared].append(part.layer)
    formats = sorted(layers, key=lambda each: (-ELEMENTS[each.format.weights.element].bits, not each.zero_points))
    return {
        f"group_{index}": {
            "targets": [f"re:{module_pattern(numbers, is_shared)}" for is_shared, numbers in layers[each].items()],
            **describe(each),
        }
        for index, each in enumerate(formats)
    }


def _own_group(quantization: Quantization) -> dict[str, Any]:
    options = {name: getattr(quantization, name) for name in ("group_size", "zero_points", "static_activations")}
    return {"quantization": quantization.name, **options}


def _compressed_tensors_group(quantization: Quantization) -> dict[str, Any]:
    weights, inputs = quantization.format.weights, quantization.format.inputs
    static = {"dynamic": False, "strategy": "tensor"} if quantization.static_activations else {}
    return {
        "format": _STORAGE[quantization.name].name,
        # A per-tensor weight scale is stored for each row, as the layer holds it.
        "weights": _arguments(weights, quantization.group_size, False) | {"symmetric": not quantization.zero_points},
        "input_activations": inputs and _arguments(inputs, inputs.group_size, True) | static,
    }


def _arguments(args: QuantArgs, group_size: int | str | None, are_inputs: bool) -> dict[str, Any]:
    """Return the fields of compressed-tensors' `QuantizationArgs`."""
    scaling: dict[str, Any] = {"strategy": "token" if are_inputs else "channel"}
    if args.group_rows > 1:
        scaling = {"strategy": "block", "block_structure": [args.group_rows, group_size]}
    elif isinstance(group_size, int):
        scaling = {"strategy": "group", "group_size": group_size}
    if args.scale == "e8m0":
        scaling["scale_dtype"] = "torch.uint8"
    kind = "int" if args.element.startswith("int") else "float"
    return {"num_bits": ELEMENTS[args.element].bits, "type": kind, "symmetric": True, "dynamic": are_inputs, **scaling}
