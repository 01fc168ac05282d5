"""A checkpoint's description of its quantization: which format each module has, and which decoder reads it.

Lists of modules left out are not consulted, since libraries match them by rules of their own. A module with only
a float weight is dense.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from moe_backends.base.checks import check_choice, check_type
from moe_backends.base.storage import read_json
from moe_backends.checkpoints import decoders
from moe_backends.checkpoints.files import find_optional_file
from moe_backends.quantization.formats import Quantization

_Settings = Mapping[str, Any]
_USUAL_MODULES = ("mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2", "feed_forward.experts.0.down_proj")


class Reading(NamedTuple):
    quantization: Quantization
    decode: decoders.Decoder


@dataclass(frozen=True)
class Scheme:
    path: Path
    settings: _Settings
    method: Callable[[_Settings, str], Reading]

    def typical(self) -> Quantization:
        """The format of a routed expert, where the description alone tells."""
        named = [key for key, kind in self.settings.items() if kind != "FLOAT" and ".experts." in key][:1]
        modules = [key.rpartition(".")[0] for key in named] or [f"model.layers.3.{name}" for name in _USUAL_MODULES]
        formats = set()
        for module in modules:
            with contextlib.suppress(ValueError):
                formats.add(self.reading(module).quantization)
        if len(formats) > 1:
            raise ValueError(
                f"{self.path}: the experts' format depends on their names; "
                "pass quantization=, or use MoELayer.from_pretrained, which reads them"
            )
        return formats.pop() if formats else self.reading(modules[0]).quantization

    def reading(self, module: str) -> Reading:
        try:
            return self.method(self.settings, module)
        except (TypeError, ValueError, KeyError, AttributeError, re.error) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path}: the quantization of {module} cannot be read: {cause}") from error


def find_scheme(model: str | os.PathLike[str], config_path: Path, settings: object) -> Scheme | None:
    """`settings` is the quantization_config of config.json, if it has one."""
    if isinstance(settings, dict) and settings.get("quant_method") not in (None, "ascend"):
        method = str(settings["quant_method"]).lower()
        if method not in _METHODS:
            raise ValueError(
                f"{config_path}: quant_method {method!r} is not supported; these are: {', '.join(_METHODS)}"
            )
        return Scheme(config_path, settings, _METHODS[method])
    for name, reader in _SIDE_FILES.items():
        if path := find_optional_file(model, name):
            return Scheme(path, read_json(path, 256), reader)
    if settings:
        raise ValueError(f"{config_path}: its quantization_config names no quant_method that is supported")
    return None


def _fp8(settings: _Settings, module: str) -> Reading:
    scheme, block = settings.get("activation_scheme", "dynamic"), settings.get("weight_block_size")
    check_choice("activation_scheme", scheme, ["dynamic"] if block else ["dynamic", "static"])
    if settings.get("expert_dtype") == "fp4" and re.search(r"\.experts\.", module):
        return Reading(Quantization("mxfp4"), decoders.microscaled)
    if block:
        check_choice("weight_block_size", block, [[128, 128]])
        return Reading(Quantization("fp8-block"), decoders.plain)
    return Reading(Quantization("w8a8-fp8", static_activations=scheme == "static"), decoders.plain)


def _gptq(settings: _Settings, module: str) -> Reading:
    matching = (own for key, own in (settings.get("dynamic") or {}).items() if re.match(key.removeprefix("+:"), module))
    settings = {**settings, **next(matching, {})}
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    check_choice("checkpoint_format", version, ["gptq", "gptq_v2"])
    check_choice("bits", settings["bits"], [4, 8])
    check_type("sym", settings.get("sym", True), bool)
    quantization = Quantization(
        f"w{settings['bits']}a16", group_size=_group(settings["group_size"]), zero_points=not settings.get("sym", True)
    )
    less_one = "word" if "gptqmodel" in str(settings.get("meta")) else "field"
    return Reading(quantization, functools.partial(decoders.gptq, less_one=less_one if version == "gptq" else None))


def _awq(settings: _Settings, module: str) -> Reading:
    check_choice("version", str(settings.get("version", "gemm")).lower(), ["gemm"])
    check_choice("bits", settings["bits"], [4])
    zero_points = settings.get("zero_point", True)
    return Reading(
        Quantization("w4a16", group_size=_group(settings["group_size"]), zero_points=zero_points), decoders.awq
    )


def _modelopt(settings: _Settings, module: str) -> Reading:
    settings = settings.get("quantization", settings)
    check_choice("quant_algo", settings["quant_algo"], ["NVFP4", "FP8"])
    if settings["quant_algo"] == "FP8":
        return Reading(Quantization("w8a8-fp8", static_activations=True), decoders.plain)
    return Reading(Quantization("nvfp4"), decoders.nvfp4)


def _modelslim(settings: _Settings, module: str) -> Reading:
    kind = settings[f"{module}.weight"]
    check_choice("its type", kind, ["W8A8_DYNAMIC", "W4A8_DYNAMIC", "W8A8_MXFP8"])
    if module in str(settings.get("metadata")):
        raise ValueError("its metadata asks for a rotation of the input, which is not supported")
    if kind == "W8A8_DYNAMIC":
        return Reading(Quantization("w8a8-int8"), decoders.plain)
    if kind == "W8A8_MXFP8":
        return Reading(Quantization("mxfp8"), decoders.microscaled)
    is_grouped = f"{module}.weight_scale_second" in settings
    group = (settings.get("group_size") or 256) if is_grouped else "channel"
    return Reading(Quantization("w4a8", group_size=group), decoders.modelslim_w4a8)


def _compressed_tensors(settings: _Settings, module: str) -> Reading:
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise ValueError("transform_config asks for rotations, which are not supported")
    group = _config_group(settings, module)
    if group.get("output_activations"):
        raise ValueError("output_activations are not supported")
    weights, inputs = group["weights"], group.get("input_activations")
    found = _summary(weights, False), _summary(inputs, True) if inputs else None
    is_packed = (group.get("format") or settings.get("format")) == "pack-quantized"
    match found:
        case (("int4" | "int8") as kind, "group" | "channel" | "tensor", size), None if is_packed:
            name = f"w{kind[3]}a16"
        case ("int4", "group" | "channel", size), ("int8", "token", _) if is_packed:
            name = "w4a8"
        case ("int8", "channel" | "tensor", _), ("int8", "token", _) if weights.get("symmetric", True):
            return Reading(Quantization("w8a8-int8"), decoders.plain)
        case ("float8", "channel" | "tensor", _), ("float8", "token" | "tensor" | "static tensor" as how, _):
            return Reading(Quantization("w8a8-fp8", static_activations=how == "static tensor"), decoders.plain)
        case ("float8", "block", [128, 128]), ("float8", "group", 128):
            return Reading(Quantization("fp8-block"), decoders.plain)
        case ("float8", "group", 32), ("float8", "group", 32):
            return Reading(Quantization("mxfp8"), decoders.microscaled)
        case ("float4", "group", 32), None | ("float4", "group", 32):
            return Reading(Quantization("w4a4-mxfp4" if inputs else "mxfp4"), decoders.microscaled)
        case ("float4", "tensor_group", 16), _:
            return Reading(Quantization("nvfp4"), decoders.nvfp4)
        case _:
            raise ValueError(f"no format has weights {found[0]} with activations {found[1]}")
    quantization = Quantization(name, group_size=_group(size), zero_points=not weights.get("symmetric", True))
    return Reading(quantization, decoders.packed_words)


def _summary(arguments: _Settings, are_inputs: bool) -> tuple[str, str, Any]:
    """The element, what shares a scale, and its size."""
    element, strategy = f"{arguments['type']}{arguments['num_bits']}", arguments["strategy"]
    if are_inputs and not arguments.get("symmetric", True):
        element = f"asymmetric {element}"
    if are_inputs and not arguments.get("dynamic"):
        strategy = f"static {strategy}"
    return element, strategy, arguments.get("block_structure") or arguments.get("group_size")


def _config_group(settings: _Settings, module: str) -> _Settings:
    """As the library has it: the module's name beats a pattern, and a pattern beats a class."""
    groups = list(settings["config_groups"].values())
    by_target = {target: group for group in groups for target in group["targets"]}
    for target in sorted(by_target, key=lambda target: (target.startswith("re:"), target)):
        if re.match(target[3:], module) if target.startswith("re:") else target == module:
            return by_target[target]
    for group in groups:
        if "Linear" in group["targets"] or len(groups) == 1:
            return group
    raise ValueError("none of config_groups targets it")


def _group(size: Any) -> int | str:
    return "channel" if size in (None, -1) else size


_METHODS: Mapping[str, Callable[[_Settings, str], Reading]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda settings, module: Reading(Quantization("mxfp4"), decoders.gpt_oss),
    "modelopt": _modelopt,
}
_SIDE_FILES = {
    "quant_model_description.json": _modelslim,
    "quant_model_description_w8a8_dynamic.json": _modelslim,
    "hf_quant_config.json": _modelopt,
}
