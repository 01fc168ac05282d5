"""Building the adapter_config.json of a converted adapter."""

import math
import re
import statistics
from collections import defaultdict
from typing import Any

from moe_backends.lora.formats.base_model import named_base
from moe_backends.lora.formats.config_reader import alpha_divisor, targets
from moe_backends.lora.formats.conversion import ConvertedAdapter
from moe_backends.lora.formats.metadata import Metadata
from moe_backends.lora.formats.names import ROLES
from moe_backends.lora.layouts import Layout

_COPIED_KEYS = (
    "base_model_name_or_path", "revision", "task_type", "auto_mapping", "bias", "fan_in_fan_out", "modules_to_save",
    "trainable_token_indices", "ensure_weight_tying", "layers_to_transform", "layers_pattern", "exclude_modules",
)  # fmt: skip
_PEFT_VERSION = "0.19.1"  # the first release that orients fused factors as they are written here

RankAndScale = tuple[int, float]


def peft_config(converted: ConvertedAdapter) -> dict[str, Any]:
    source = converted.source_config
    rslora = bool(source.get("use_rslora")) and not converted.uniform
    sizes = [(each.rank, each.scale) for layer in converted.layers for each in layer.factors.values()]
    rank, scale = default = statistics.mode(sizes)
    patterns = {} if converted.uniform else _patterns(converted, default, rslora)
    config = {key: source[key] for key in _COPIED_KEYS if source.get(key) is not None} | {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _alpha(rank, scale, rslora),
        "use_rslora": rslora,
        "rank_pattern": {pattern: size[0] for pattern, size in patterns.items()},
        "alpha_pattern": {pattern: _alpha(*size, rslora) for pattern, size in patterns.items()},
        **_targets(converted),
    }
    if not config["target_modules"]:  # PEFT rejects the layers_* keys without target_modules
        config = {key: value for key, value in config.items() if not key.startswith("layers_")}
    # PEFT warns about unknown keys, so the metadata is left out if the rest of the file implies it.
    named, has_gate = named_base(config), any("gate" in layer.factors for layer in converted.layers)
    implied = Metadata(named.interleaved, True if has_gate else named.gated)
    return config if converted.metadata == implied else config | converted.metadata.to_config()


def _alpha(rank: int, scale: float, rslora: bool) -> float:
    """Return the roundest lora_alpha from which a reader computes exactly `scale`."""
    alpha = scale * alpha_divisor(rank, rslora)
    near = round(alpha), round(alpha, 6), alpha, math.nextafter(alpha, math.inf), math.nextafter(alpha, -math.inf)
    return next((each for each in near if each / alpha_divisor(rank, rslora) == scale), alpha)


def _patterns(converted: ConvertedAdapter, default: RankAndScale, rslora: bool) -> dict[str, RankAndScale]:
    """Return the regexes for rank_pattern and alpha_pattern, for the modules that differ from `default`."""
    by_leaf: dict[str, dict[int, RankAndScale]] = defaultdict(dict)
    for layer in converted.layers:
        for role, each in layer.factors.items():
            by_leaf[layer.module_names[role]][layer.number] = each.rank, each.scale
        if gate := layer.factors.get("gate"):  # PEFT fuses gate and up on loading, and then looks up this name
            by_leaf["gate_up_proj"][layer.number] = gate.rank + layer.factors["up"].rank, gate.scale
    patterns: dict[str, RankAndScale] = {}
    for leaf, sizes in by_leaf.items():
        implied: RankAndScale | None = default
        if leaf == "gate_up_proj" and converted.layout is Layout.PER_EXPERT:
            implied = None if rslora else (2 * default[0], default[1])
        elif leaf == "gate_up_proj" and any(name.split(".")[-1] in ROLES for name in converted.other_modules):
            implied = None  # a dense gate_proj among the targets makes PEFT double this rank
        end = r"experts\.(\d+\.)?" + ("(w2|down_proj)" if leaf == "w2" else leaf)
        if len(set(sizes.values())) == 1:
            found = {end: next(iter(sizes.values()))}
        else:
            found = {rf"layers\.{number}\.(\w+\.)?{end}": size for number, size in sizes.items()}
        patterns |= {pattern: size for pattern, size in found.items() if size != implied}
    others = converted.other_modules.items()
    return patterns | {rf"{re.escape(module)}(\.weight)?": size for module, size in others if size != default}


def _targets(converted: ConvertedAdapter) -> dict[str, list[str] | None]:
    modules, parameters = set(), set()
    for module in converted.other_modules:
        leaf = module.rpartition(".")[2]
        if targets(converted.source_config, "target_parameters", f"{module}.weight"):
            parameters.add(f"{module}.weight")
        else:  # in PEFT, a bare projection name would match the experts too
            modules.add(module if leaf in ROLES else leaf)
    for layer in converted.layers:
        module_names = {layer.module_names[role] for role in layer.factors}
        if converted.layout.fuses_gate_and_up:  # transformers 5 has renamed some blocks
            blocks = layer.block, layer.block.replace("block_sparse_moe", "mlp")
            parameters |= {f"{block}.experts.{leaf}" for block in blocks for leaf in module_names}
        else:
            modules |= module_names
    return {"target_modules": sorted(modules), "target_parameters": sorted(parameters) or None}
