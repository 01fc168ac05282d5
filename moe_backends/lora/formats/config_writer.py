"""The adapter_config.json that goes with an arranged adapter."""

import math
import re
import statistics
from collections import defaultdict
from typing import Any

from moe_backends.lora.formats.base_model import named_base
from moe_backends.lora.formats.config_reader import divisor, targets
from moe_backends.lora.formats.conversion import Arranged
from moe_backends.lora.formats.metadata import Notes
from moe_backends.lora.formats.names import ROLES
from moe_backends.lora.layouts import Layout

_KEPT = (
    "base_model_name_or_path", "revision", "task_type", "auto_mapping", "bias", "fan_in_fan_out", "modules_to_save",
    "trainable_token_indices", "ensure_weight_tying", "layers_to_transform", "layers_pattern", "exclude_modules",
)  # fmt: skip
_PEFT_VERSION = "0.19.1"  # the first release whose fused factors lie as they are written here

Size = tuple[int, float]  # rank and scale


def peft_config(arranged: Arranged) -> dict[str, Any]:
    source = arranged.source_config
    stabilized = bool(source.get("use_rslora")) and not arranged.uniform
    sizes = [(each.rank, each.scale) for layer in arranged.layers for each in layer.factors.values()]
    rank, scale = usual = statistics.mode(sizes)
    patterns = {} if arranged.uniform else _patterns(arranged, usual, stabilized)
    config = {key: source[key] for key in _KEPT if source.get(key) is not None} | {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _alpha(rank, scale, stabilized),
        "use_rslora": stabilized,
        "rank_pattern": {pattern: size[0] for pattern, size in patterns.items()},
        "alpha_pattern": {pattern: _alpha(*size, stabilized) for pattern, size in patterns.items()},
        **_targets(arranged),
    }
    if not config["target_modules"]:  # PEFT refuses these without modules
        config = {key: value for key, value in config.items() if not key.startswith("layers_")}
    # PEFT warns of a key that it does not know, so ours is left out when the rest says as much.
    named, has_gate = named_base(config), any("gate" in layer.factors for layer in arranged.layers)
    implied = Notes(named.interleaved, True if has_gate else named.gated)
    return config if arranged.notes == implied else config | arranged.notes.written()


def _alpha(rank: int, scale: float, stabilized: bool) -> float:
    """The plainest that gives back `scale`."""
    alpha = scale * divisor(rank, stabilized)
    near = round(alpha), round(alpha, 6), alpha, math.nextafter(alpha, math.inf), math.nextafter(alpha, -math.inf)
    return next((each for each in near if each / divisor(rank, stabilized) == scale), alpha)


def _patterns(arranged: Arranged, usual: Size, stabilized: bool) -> dict[str, Size]:
    by_leaf: dict[str, dict[int, Size]] = defaultdict(dict)
    for layer in arranged.layers:
        for role, each in layer.factors.items():
            by_leaf[layer.leaves[role]][layer.number] = each.rank, each.scale
        if gate := layer.factors.get("gate"):  # PEFT fuses gate and up as it loads, and then looks this name up
            by_leaf["gate_up_proj"][layer.number] = gate.rank + layer.factors["up"].rank, gate.scale
    patterns: dict[str, Size] = {}
    for leaf, sizes in by_leaf.items():
        implied: Size | None = usual
        if leaf == "gate_up_proj" and arranged.layout is Layout.PER_EXPERT:
            implied = None if stabilized else (2 * usual[0], usual[1])
        elif leaf == "gate_up_proj" and any(name.split(".")[-1] in ROLES for name in arranged.other_modules):
            implied = None  # a dense gate_proj among the targets makes PEFT double this rank
        end = r"experts\.(\d+\.)?" + ("(w2|down_proj)" if leaf == "w2" else leaf)
        if len(set(sizes.values())) == 1:
            found = {end: next(iter(sizes.values()))}
        else:
            found = {rf"layers\.{number}\.(\w+\.)?{end}": size for number, size in sizes.items()}
        patterns |= {pattern: size for pattern, size in found.items() if size != implied}
    others = arranged.other_modules.items()
    return patterns | {rf"{re.escape(module)}(\.weight)?": size for module, size in others if size != usual}


def _targets(arranged: Arranged) -> dict[str, list[str] | None]:
    modules, parameters = set(), set()
    for module in arranged.other_modules:
        leaf = module.rpartition(".")[2]
        if targets(arranged.source_config, "target_parameters", f"{module}.weight"):
            parameters.add(f"{module}.weight")
        else:  # PEFT would take a bare projection's name for the experts too
            modules.add(module if leaf in ROLES else leaf)
    for layer in arranged.layers:
        leaves = {layer.leaves[role] for role in layer.factors}
        if arranged.layout.fuses_gate_and_up:  # transformers 5 has renamed some blocks
            blocks = layer.block, layer.block.replace("block_sparse_moe", "mlp")
            parameters |= {f"{block}.experts.{leaf}" for block in blocks for leaf in leaves}
        else:
            modules |= leaves
    return {"target_modules": sorted(modules), "target_parameters": sorted(parameters) or None}
