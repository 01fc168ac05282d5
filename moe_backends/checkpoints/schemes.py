"""Parsing a checkpoint's quantization config: which format each module has, and which decoder reads it.

Ignore lists such as `modules_to_not_convert` do not decide how a tensor is read, because each library matches them by
its own rules. Instead, a module whose only weight tensor is floating-point counts as dense.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_backends.base.checks import check_choice, check_type
from moe_backends.base.limits import MAX_LISTING_MIB
from moe_backends.base.storage import read_json
from moe_backends.checkpoints import decoders, integer_formats
from moe_backends.checkpoints.files import Location, find_optional_file
from moe_backends.checkpoints.module_format import Expanded, ModuleFormat, Settings
from moe_backends.checkpoints.names import layer_number
from moe_backends.checkpoints.vendors import auto_round, bitsandbytes, modelopt, quark, w4afp8
from moe_backends.quantization.formats import Quantization

OWN_METHOD, OWN_VERSION = "moe-backends", 1
"""The `quant_method` for experts that other libraries would misread, and the version of its config."""

_Section = Mapping[str, Any]
_USUAL_MODULES = ("mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2", "feed_forward.experts.0.down_proj")
_IGNORE_LISTS = ("ignore", "modules_to_not_convert", "exclude", "exclude_modules")
_MODULE_TABLES = ("quantized_layers", "extra_config", "layer_quant_config")
_MXFP8 = ModuleFormat(Quantization("mxfp8"), decoders.microscaled)

_Method = Callable[[Settings, str], ModuleFormat | Expanded | None]
"""Returns the format of the module of this name, or None if the config says that it is dense."""


@dataclass(frozen=True)
class Scheme:
    """A quantization config. `method` is the parser for its library, and takes `settings` and a module's name."""

    path: Path
    settings: Settings
    method: _Method

    def expert_quantization(self, layers: Sequence[int]) -> Quantization | None:
        """Return the format of these layers' routed experts without opening the tensors. Raise if there are several."""
        ignored = self._names_in(_IGNORE_LISTS, list)
        dense = {layer_number(name) for name in ignored if _is_experts(name)}
        # A glob may be for a layer that has no experts, so it decides only if no other layer is asked for.
        globs = [name for name in ignored if "*" in name]
        if all(layer in dense or _covers_layer(globs, layer) for layer in layers):
            return None
        if dense.intersection(layers):
            raise ValueError(
                f"{self.path}: only some layers' experts are quantized; pass layer= or quantization= "
                "(--quantization in a command)"
            )
        modules, found, errors = self._expert_modules(layers), [], []
        for module in modules:
            try:
                found.append(self.format_of(module))
            except ValueError as error:
                errors.append(error)
        if errors and not any(found):
            raise errors[0]
        # A name that the config leaves dense may be one that this model does not have.
        formats = {each.quantization if isinstance(each, ModuleFormat) else None for each in found if each}
        if len(formats) > 1:
            raise ValueError(
                f"{self.path}: the experts' format depends on their names; pass layer= if it differs by layer, "
                "pass quantization= (--quantization in a command), or use MoELayer.from_pretrained, which reads them"
            )
        return formats.pop() if formats else None

    def common_quantization(self, modules: Iterable[str]) -> Quantization | None:
        """Return the format of all these modules, or None if there are none, or if they differ or are expanded."""
        formats = {
            each.quantization if isinstance(each, ModuleFormat) else None for each in map(self.format_of, modules)
        }
        return formats.pop() if len(formats) == 1 else None

    def _expert_modules(self, layers: Sequence[int]) -> list[str]:
        """Return names that these layers' routed experts may have: those that the config gives, or the usual ones."""
        if by_tensor := [key for key, kind in self.settings.items() if kind != "FLOAT" and ".experts." in key]:
            return [by_tensor[0].rpartition(".")[0]]
        named = {layer_number(name): name for name in self._names_in(_MODULE_TABLES, dict) if _is_experts(name)}
        return [name for layer in layers for name in ([named[layer]] if layer in named else _usual_modules(layer))]

    def _names_in(self, keys: Iterable[str], kind: type[list[Any] | dict[str, Any]]) -> list[str]:
        """Return the module names and patterns under these keys, skipping any value that is not a `kind`."""
        section = self.settings.get("quantization", self.settings)  # hf_quant_config.json nests its settings
        values = [section.get(key) for key in keys if isinstance(section, dict)]
        return [name for each in values if isinstance(each, kind) for name in each if isinstance(name, str)]

    def format_of(self, module: str) -> ModuleFormat | Expanded | None:
        try:
            auto_round.check_no_rotation(self.settings)  # it also exports under other libraries' `quant_method`
            return self.method(self.settings, module)
        except (TypeError, ValueError, KeyError, AttributeError, re.error) as error:
            cause = f"it has no key {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path}: the quantization of {module} cannot be read: {cause}") from error


def find_scheme(model: Location, config_path: Path, settings: object) -> Scheme | None:
    """Return the quantization config, from config.json or from a library's own file, or None if there is none.

    `settings` is the `quantization_config` of config.json, if it has one. Raises `NotCachedError` if only the hub
    could tell whether there is such a file.
    """
    if isinstance(settings, dict) and settings.get("quant_method") not in (None, "ascend"):
        method = str(settings["quant_method"]).lower()
        if method not in _METHODS:
            raise ValueError(
                f"{config_path}: quant_method {method!r} is not supported; use one of {', '.join(_METHODS)}"
            )
        return Scheme(config_path, Settings(settings), _METHODS[method])
    if path := find_optional_file(model, *SIDE_FILES):
        return Scheme(path, Settings(read_json(path, MAX_LISTING_MIB)), SIDE_FILES[path.name])
    if settings:
        raise ValueError(f"{config_path}: its quantization_config names no quant_method that is supported")
    return None


def _fp8(settings: Settings, module: str) -> ModuleFormat:
    scheme, block = settings.get("activation_scheme", "dynamic"), settings.get("weight_block_size")
    check_choice("activation_scheme", scheme, ["dynamic"] if block else ["dynamic", "static"])
    check_choice("moe_quant_algo", settings.get("moe_quant_algo"), [None, "NVFP4"])
    # ModelOpt converts DeepSeek-V4's routed experts, but not those for multi-token prediction, and keeps expert_dtype.
    if settings.get("moe_quant_algo") and ".experts." in module and "mtp" not in module.split("."):
        return ModuleFormat(Quantization("nvfp4"), decoders.nvfp4)
    if settings.get("expert_dtype") == "fp4" and ".experts." in module:
        return ModuleFormat(Quantization("mxfp4"), decoders.microscaled)
    if block == [1, 32]:
        return _MXFP8
    if block:
        check_choice("weight_block_size", block, [[128, 128], [1, 32]])
        return ModuleFormat(Quantization("fp8-block"), decoders.float_scaled)
    return ModuleFormat(Quantization("w8a8-fp8", static_activations=scheme == "static"), decoders.float_scaled)


def _gptq(settings: Settings, module: str) -> ModuleFormat:
    matching = (own for key, own in (settings.get("dynamic") or {}).items() if re.match(key.removeprefix("+:"), module))
    settings = Settings({**settings, **next(matching, {})})
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    check_choice("checkpoint_format", version, ["gptq", "gptq_v2"])
    check_type("sym", settings.get("sym", True), bool)
    zero_offset = None if version == "gptq_v2" else "word" if "gptqmodel" in str(settings.get("meta")) else "field"
    return integer_formats.gptq(settings["bits"], settings["group_size"], not settings.get("sym", True), zero_offset)


def _awq(settings: Settings, module: str) -> ModuleFormat:
    check_choice("version", str(settings.get("version", "gemm")).lower(), ["gemm"])
    return integer_formats.awq(settings["bits"], settings["group_size"], settings.get("zero_point", True))


def _modelslim(settings: Settings, module: str) -> ModuleFormat:
    kind = settings[f"{module}.weight"]
    check_choice("its type", kind, ["W8A8_DYNAMIC", "W4A8_DYNAMIC", "W8A8_MXFP8"])
    if module in str(settings.get("metadata")):
        raise ValueError("its metadata asks for a rotation of the input, which is not supported")
    if kind == "W8A8_DYNAMIC":
        return ModuleFormat(Quantization("w8a8-int8"), decoders.float_scaled)
    if kind == "W8A8_MXFP8":
        return _MXFP8
    is_grouped = f"{module}.weight_scale_second" in settings
    group = (settings.get("group_size") or 256) if is_grouped else "channel"
    return ModuleFormat(Quantization("w4a8", group_size=group), decoders.modelslim_w4a8)


def _compressed_tensors(settings: Settings, module: str) -> ModuleFormat:
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise ValueError("transform_config asks for rotations, which are not supported")
    group = _config_group(settings, module)
    if group.get("output_activations"):
        raise ValueError("output_activations are not supported")
    weights, inputs = group["weights"], group.get("input_activations")
    found = _summarize(weights, False), _summarize(inputs, True) if inputs else None
    is_packed = (group.get("format") or settings.get("format")) == "pack-quantized"
    match found:
        case (("int4" | "int8") as kind, "group" | "channel" | "tensor", size), None if is_packed:
            name = f"w{kind[3]}a16"
        case ("int4", "group" | "channel", size), ("int8", "token", _) if is_packed:
            name = "w4a8"
        case ("int8", "channel" | "tensor", _), ("int8", "token", _) if weights.get("symmetric", True):
            return ModuleFormat(Quantization("w8a8-int8"), decoders.float_scaled)
        case ("float8", "channel" | "tensor", _), ("float8", "token" | "tensor" | "static tensor" as how, _):
            return ModuleFormat(
                Quantization("w8a8-fp8", static_activations=how == "static tensor"), decoders.float_scaled
            )
        case ("float8", "block", [128, 128]), ("float8", "group", 128):
            return ModuleFormat(Quantization("fp8-block"), decoders.float_scaled)
        case ("float8", "group", 32), ("float8", "group", 32):
            return _MXFP8
        case ("float4", "group", 32), None | ("float4", "group", 32):
            return ModuleFormat(Quantization("w4a4-mxfp4" if inputs else "mxfp4"), decoders.microscaled)
        case ("float4", "tensor_group", 16), _:
            return ModuleFormat(Quantization("nvfp4"), decoders.nvfp4)
        case _:
            raise ValueError(f"no format has weights {found[0]} with activations {found[1]}")
    quantization = Quantization(
        name, group_size=integer_formats.columns(size), zero_points=not weights.get("symmetric", True)
    )
    return ModuleFormat(quantization, decoders.pack_quantized)


def _own(settings: Settings, module: str) -> ModuleFormat:
    check_choice("version", settings["version"], [OWN_VERSION])
    group = _config_group(settings, module)
    options = {name: group[name] for name in ("group_size", "zero_points", "static_activations")}
    quantization = Quantization(group["quantization"], **options)
    by_scale = {"e8m0": decoders.microscaled, "e4m3": decoders.nvfp4, "float": decoders.float_scaled}
    is_packed = "zero_points" in quantization.format.options
    return ModuleFormat(
        quantization, decoders.pack_quantized if is_packed else by_scale[quantization.format.weights.scale]
    )


def _summarize(arguments: _Section, are_inputs: bool) -> tuple[str, str, Any]:
    """Return the element type, the scaling strategy, and the group or block size."""
    element, strategy = f"{arguments['type']}{arguments['num_bits']}", arguments["strategy"]
    if are_inputs and not arguments.get("symmetric", True):
        element = f"asymmetric {element}"
    if are_inputs and not arguments.get("dynamic"):
        strategy = f"static {strategy}"
    return element, strategy, arguments.get("block_structure") or arguments.get("group_size")


def _config_group(settings: Settings, module: str) -> _Section:
    """Return the module's config group. As in compressed-tensors, an exact name wins, then a regex, then a class."""
    by_name, patterns, default = settings.memo("targets", lambda: _targets(settings))
    group = by_name.get(module) or next((group for regex, group in patterns if re.match(regex, module)), default)
    if group is None:
        raise ValueError("none of config_groups targets it")
    return group


def _targets(settings: Settings) -> tuple[dict[str, _Section], list[tuple[str, _Section]], _Section | None]:
    """Return the config groups by exact name and by regex, and the default one."""
    groups = list(settings["config_groups"].values())
    by_target = {target: group for group in groups for target in group["targets"]}
    patterns = [(target[3:], by_target[target]) for target in sorted(by_target) if target.startswith("re:")]
    return by_target, patterns, next((g for g in groups if "Linear" in g["targets"] or len(groups) == 1), None)


def _usual_modules(layer: int) -> list[str]:
    return [f"model.layers.{layer}.{name}" for name in _USUAL_MODULES]


def _covers_layer(globs: Sequence[str], layer: int) -> bool:
    """Return whether a glob, such as "model.layers.61*", matches a layer's experts whatever their block is called."""
    return any(all(fnmatch.fnmatchcase(module, glob) for module in _usual_modules(layer)) for glob in globs)


def _is_experts(name: str) -> bool:
    """Return whether a name in a config stands for a block's routed experts, or for the first one's last matrix."""
    return name.endswith((".experts", ".experts.0.down_proj", ".experts.0.w2"))


_METHODS: Mapping[str, _Method] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda settings, module: ModuleFormat(Quantization("mxfp4"), decoders.gpt_oss),
    "mxfp8": lambda settings, module: _MXFP8,
    **dict.fromkeys(["modelopt", "modelopt_fp4", "modelopt_mixed"], modelopt.format_of),
    "quark": quark.format_of,
    "auto-round": auto_round.format_of,
    "bitsandbytes": bitsandbytes.format_of,
    "w4afp8": w4afp8.format_of,
    OWN_METHOD: _own,
}
SIDE_FILES: Mapping[str, _Method] = {
    "quant_model_description.json": _modelslim,
    "quant_model_description_w8a8_dynamic.json": _modelslim,
    "hf_quant_config.json": modelopt.format_of,
}
