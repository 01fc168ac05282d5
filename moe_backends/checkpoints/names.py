"""Finding the tensors of one MoE block in a checkpoint, and each one's role, from their names."""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from moe_backends.checkpoints.tensors import TensorFiles

_IN_DECODER = r"(?!.*\b(?:mtp|visual|vision\w*|audio\w*)\.)"
_LAYER = re.compile(rf"{_IN_DECODER}((?:.*\.)?layers\.(\d+)\.)(\w+)\.(.+)")
_IN_BLOCK = re.compile(r"(.+?)\.(?:experts\.|router\.|(?<=\.moe\.))")
_ROLES = {
    "gate_up_proj": "gate_up", "input_linear": "gate_up", "gate_proj": "gate", "w1": "gate",
    "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down", "output_linear": "down",
}  # fmt: skip
_PROJECTION = f"(?P<role>{'|'.join(_ROLES)})"
_SHARED = r"(?:shared_experts?|shared_mlp|share_expert)"
_KEY = r"(?P<key>weight\.[\w.]+|\w+)"  # bitsandbytes has keys such as "weight.absmax"
# These patterns match the part of a tensor's name that follows the block's name.
_PER_EXPERT = re.compile(rf"(?P<module>experts\.(?P<expert>\d+)\.{_PROJECTION})\.{_KEY}")
_LISTED = re.compile(rf"(?P<module>experts\.{_PROJECTION}s\.(?P<expert>\d+))\.{_KEY}")  # Unsloth's gpt-oss
_STACKED_PARAMETER = re.compile(rf"(?P<module>experts\.{_PROJECTION})(?:_(?P<key>\w+))?")
_STACKED_MODULE = re.compile(rf"(?P<module>(?:experts\.)?{_PROJECTION})\.{_KEY}")
_SHARED_MODULE = re.compile(rf"(?P<module>{_SHARED}\.{_PROJECTION})\.{_KEY}")
_SELECTION_BIAS = re.compile(r"(?:\w+\.)*(?:e_score_correction_bias|expert_bias|router_bias)")
_GATE = re.compile(rf"(?P<module>shared_expert_gate|(?:gate|router)(?:\.(?:layer|linear|gate|classifier|wg))?)\.{_KEY}")
_LATENT_ROLES = {
    "fc1_latent_proj": "latent_in", "routed_expert_down_proj": "latent_in", "routed_expert_norm": "latent_norm",
    "fc2_latent_proj": "latent_out", "routed_expert_up_proj": "latent_out",
}  # fmt: skip
_LATENT = re.compile(rf"(?P<module>{'|'.join(_LATENT_ROLES)})\.{_KEY}")
# A bare parameter has no ".weight", and its scales are suffixes, such as "down_proj_scale". These are the usual keys.
_PARAMETER_KEYS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


@dataclass
class Module:
    """One linear layer, or a stack of them. `tensors` maps a key, such as "weight" or "scales", to the full name."""

    name: str
    is_parameter: bool = False
    tensors: dict[str, str] = field(default_factory=dict)

    def tensor(self, key: str) -> str:
        """Return the full name of the tensor `key`, or the name that it would have if it is missing."""
        return self.tensors.get(key, f"{self.name}{'_' if self.is_parameter else '.'}{key}")


Projections = dict[str, Module]  # by role: "gate", "up" or "gate_up", and "down"


@dataclass
class Block:
    """The tensor names of one MoE block, sorted by role. Routed experts are either `per_expert` or `stacked`."""

    prefix: str
    experts_only: bool = False
    per_expert: dict[int, Projections] = field(default_factory=lambda: defaultdict(dict))
    stacked: Projections = field(default_factory=dict)
    shared: Projections = field(default_factory=dict)
    gates: dict[str, Module] = field(default_factory=dict)
    latent: dict[str, Module] = field(default_factory=dict)
    selection_bias: str | None = None
    names: list[str] = field(default_factory=list)

    def add(self, files: TensorFiles, prefix: str, name: str) -> None:
        """Record a tensor, or raise if its role is unknown. With `experts_only`, skip all but the routed experts'."""
        is_routed = name.startswith("experts.") or _STACKED_MODULE.fullmatch(name)
        if not self.experts_only or (is_routed and not _SELECTION_BIAS.fullmatch(name)):
            _classify(self, prefix, name, files)
            self.names.append(prefix + name)


def layer_number(name: str) -> int | None:
    """Return the index of the decoder layer that is or contains the module `name`, or None."""
    match = _LAYER.fullmatch(f"{name}.module.weight")
    return int(match[2]) if match else None


def split_name(name: str) -> tuple[str, str]:
    """Return the module that a tensor belongs to, and the tensor's key within it."""
    match = re.fullmatch(rf"(?P<module>.*?)\.{_KEY}", name)
    return (match["module"], match["key"]) if match else ("", name)


def portable_name(module: str) -> str:
    """Return a module's name without the parts that a config and its checkpoint may spell differently.

    A quantizer names the modules of the model in memory, and transformers renames them when it saves. So the prefix
    of the decoder layers is dropped, as is the name of an MoE block, and an expert's matrix is named by its role.
    """
    if not (match := _LAYER.fullmatch(f"{module}.")):
        return "lm_head" if module.endswith(".lm_head") else module
    parts = f"{match[3]}.{match[4]}".split(".")[:-1]
    if parts[1] == "experts" or is_shared(parts[1]):
        parts = [_ROLES.get(part, part) for part in parts[1:]]
    return ".".join(["layers", match[2], *parts])


def is_selection_bias(name: str) -> bool:
    return _SELECTION_BIAS.fullmatch(name) is not None


def is_shared(name: str) -> bool:
    return re.fullmatch(_SHARED, name) is not None


def module_pattern(layers: Iterable[int], is_shared: bool) -> str:
    """Return a regex for the matrices of these layers' routed experts, or of their shared experts.

    It leaves the block's name open, because a checkpoint, transformers and vLLM may each have another one.
    """
    expert = _SHARED if is_shared else r"experts\.\d+"
    numbers = "|".join(map(str, layers))
    return rf"{_IN_DECODER}(?:.*\.)?layers\.(?:{numbers})\.(?:\w+\.)?{expert}\.(?:{'|'.join(_ROLES)})$"


class _Layers:
    """A checkpoint's tensor names by decoder layer, and the names of each layer's MoE blocks."""

    def __init__(self, names: Iterable[str]) -> None:
        self.tensors: dict[int, list[str]] = {}
        self.moe_prefixes: dict[int, set[str]] = {}
        for match in filter(None, map(_LAYER.fullmatch, names)):
            self.tensors.setdefault(int(match[2]), []).append(match[0])
            if match[3] == "moe" or match[4].startswith(("experts.", "router.")):
                self.moe_prefixes.setdefault(int(match[2]), set()).add(match[1] + match[3])


_LAYERS = weakref.WeakKeyDictionary[TensorFiles, _Layers]()


def _layers_of(files: TensorFiles) -> _Layers:
    """Scan a checkpoint's names only once, since there may be 200,000 of them and every layer needs its own."""
    if files not in _LAYERS:
        _LAYERS[files] = _Layers(files.shards)
    return _LAYERS[files]


def count_layers(files: TensorFiles) -> int:
    """Return the number of decoder layers, or 0 if the tensors' names do not show it."""
    return max(_layers_of(files).tensors, default=-1) + 1


def find_block(files: TensorFiles, layer: int | str, experts_only: bool = False) -> Block:
    """Return the MoE block of the decoder layer of this number, or the only one in the module of this name."""
    if isinstance(layer, str):
        return _collect(files, _prefix_within(files, layer), files.shards, experts_only)
    layers = _layers_of(files)
    members = list(filter(None, map(_LAYER.fullmatch, layers.tensors.get(layer, ()))))
    moe_prefixes = layers.moe_prefixes
    if bare_experts := [m for m in members if m[3] == "experts"]:
        if not experts_only:
            raise ValueError(
                f"{files.where(bare_experts[0][0])} is not inside an MoE block, "
                "so its routing depends on model code that is not supported"
            )
        block = Block(bare_experts[0][1], experts_only)
        for match in bare_experts:
            block.add(files, block.prefix, f"experts.{match[4]}")
        return block
    if layer not in moe_prefixes:
        fact = "is dense" if members else "does not exist"
        known = ", ".join(map(str, sorted(moe_prefixes))) or "none"
        raise ValueError(f"{files.listing}: layer {layer} {fact}; the layers with experts are: {known}")
    prefix, *others = sorted(moe_prefixes[layer])
    if others:
        raise ValueError(f"{files.listing}: layer {layer} has more than one set of experts: {prefix}, {others[0]}")

    return _collect(files, prefix, layers.tensors[layer], experts_only)


def _prefix_within(files: TensorFiles, module: str) -> str:
    found = {match[1] for match in map(_IN_BLOCK.match, files.shards) if match}
    inside = sorted(each for each in found if f"{each}.".startswith(f"{module.removesuffix('.')}."))
    if len(inside) != 1:
        others = sorted(found, key=lambda each: (layer_number(each) is not None, each))
        fact = f"has {len(inside)} MoE blocks" if inside else "is not the name of an MoE block"
        raise ValueError(
            f"{files.listing}: {module!r} {fact}; give a layer's number, or a name such as "
            f"{', '.join((inside or others)[:3]) or 'model.layers.0.mlp'}"
        )
    return inside[0]


def _collect(files: TensorFiles, prefix: str, names: Iterable[str], experts_only: bool) -> Block:
    block, parent = Block(f"{prefix}.", experts_only), "".join(prefix.rpartition(".")[:2])
    for name in names:
        if name.startswith(block.prefix):
            block.add(files, block.prefix, name.removeprefix(block.prefix))
        elif name.startswith(parent) and is_shared(name.removeprefix(parent).partition(".")[0]):
            block.add(files, parent, name.removeprefix(parent))  # in some families it is a sibling of the block
    return block


def _classify(block: Block, prefix: str, name: str, files: TensorFiles) -> None:
    if _SELECTION_BIAS.fullmatch(name) and block.selection_bias is None:
        block.selection_bias = prefix + name
        return
    patterns = (_PER_EXPERT, _LISTED, _STACKED_PARAMETER, _STACKED_MODULE, _SHARED_MODULE, _GATE, _LATENT)
    match = next(filter(None, (pattern.fullmatch(name) for pattern in patterns)), None)
    if match is None or match["key"] == "tid2eid":  # a table that routes by token id
        raise ValueError(f"{files.where(prefix + name)} is part of the MoE block, but MoELayer has no such tensor")
    if match.re is _GATE:
        modules, role = block.gates, "shared_expert_gate" if name.startswith("shared") else "router"
    elif match.re is _LATENT:
        modules, role = block.latent, _LATENT_ROLES[match["module"]]
    elif match.re in (_PER_EXPERT, _LISTED):
        modules, role = block.per_expert[int(match["expert"])], _ROLES[match["role"]]
    else:
        modules, role = block.shared if match.re is _SHARED_MODULE else block.stacked, _ROLES[match["role"]]
    module = modules.setdefault(role, Module(prefix + match["module"], match.re is _STACKED_PARAMETER))
    if match["key"] != "input_scale" and module.tensors.keys() == {"input_scale"}:
        module.name = prefix + match["module"]  # w4afp8 has w1.input_scale beside gate_proj.weight
    if module.name != prefix + match["module"] and (match["key"] != "input_scale" or "input_scale" in module.tensors):
        raise ValueError(f"{files.where(prefix + name)} has the same role as {module.name}")
    module.tensors[_PARAMETER_KEYS.get(match["key"], match["key"]) if module.is_parameter else match["key"]] = (
        prefix + name
    )
