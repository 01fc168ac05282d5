"""Reading and validating adapter_config.json, by the same rules as PEFT."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_backends.base.checks import check_choice, check_int, check_type
from moe_backends.base.limits import MAX_WIDTH
from moe_backends.base.storage import read_json
from moe_backends.lora.formats.metadata import Metadata, check_scale

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"

# Each variant of LoRA has a `use_*` or `*_config` key, so those that are not known to be harmless are refused.
_VARIANT = re.compile(r"use_\w+|\w+_config|lora_bias|alora_invocation_tokens|layer_replication")
_INIT_CONFIGS = ("eva_config", "corda_config", "loftq_config", "astra_config", "lora_ga_config")
_HARMLESS = ("use_rslora", "megatron_config", "runtime_config", "velora_config", *_INIT_CONFIGS)
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga")


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self.path, self.content = path, read_json(path)
        try:
            refuse_variants(self.content)
            self.metadata = Metadata.read(self.content)
            self._ranks = self._patterns("rank_pattern", "r", lambda name, value: check_int(name, value, 1, MAX_WIDTH))
            self._alphas = self._patterns("alpha_pattern", "lora_alpha", check_scale)
            check_choice("use_rslora", self.content.get("use_rslora"), (True, False, None))
            for key in ("target_parameters", "target_modules"):
                if not isinstance(self.content.get(key) or "", str):
                    check_type(key, self.content[key], list)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error

    def _patterns(self, key: str, default: str, check: Any) -> list[tuple[re.Pattern[str], Any]]:
        if default not in self.content:
            raise ValueError(f"it does not give {default}")
        check(default, self.content[default])
        check_type(key, self.content.get(key) or {}, dict)
        patterns = []
        for pattern, value in (self.content.get(key) or {}).items():
            check(f"{key}[{pattern!r}]", value)
            try:
                patterns.append((re.compile(rf"(.*\.)?({pattern})$"), value))
            except re.error as error:
                raise ValueError(f"{key} has {pattern!r}, which is not a valid regular expression: {error}") from error
        return [*patterns, (re.compile(""), self.content[default])]

    def rank(self, module: str) -> int:
        return next(rank for pattern, rank in self._ranks if pattern.match(module))

    def scale(self, module: str) -> float:
        alpha = next(alpha for pattern, alpha in self._alphas if pattern.match(module))
        return alpha / alpha_divisor(self.rank(module), bool(self.content.get("use_rslora")))

    def targets_some_experts(self, block: str) -> bool:
        """Return whether the config targets experts by index, or the metadata marks `block` as partial.

        If neither is so, a file that has only the first few experts was made for a smaller model.
        """
        is_numbered = re.search(r"(experts|_projs)\W*\d", str(self.content.get("target_modules"))) is not None
        return is_numbered or block in self.metadata.partial_blocks

    @property
    def peft_version(self) -> tuple[int, ...] | None:
        """The PEFT version. None if it is missing, or is a development build from when the factors' order changed."""
        match = re.match(r"(\d+)\.(\d+)\.(\d+)(.*)", str(self.content.get("peft_version")))
        if not match:
            return None
        version = tuple(map(int, match.groups()[:3]))
        return None if match[4] and (0, 18, 1) <= version <= (0, 19, 1) else version


def alpha_divisor(rank: int, rslora: bool) -> float:
    """Return what alpha is divided by to give the scale. Rank-stabilized LoRA uses the square root of the rank."""
    return math.sqrt(rank) if rslora else rank


def targets(config: Mapping[str, Any], key: str, name: str) -> bool:
    """Return whether the list under `key` contains `name`, or a suffix of it that starts after a dot."""
    listed = config.get(key) or []
    return any(f".{name}".endswith(f".{target}") for target in ([listed] if isinstance(listed, str) else listed))


def refuse_variants(content: Mapping[str, Any]) -> None:
    if str(content.get("peft_type", "LORA")).upper() != "LORA":
        raise ValueError(f"peft_type is {content['peft_type']!r}, and only LORA is supported")
    for key, value in content.items():
        if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
            raise ValueError(
                f"{key} is set, which changes the result, and only plain LoRA is supported; "
                "merge this adapter into its base with PEFT instead"
            )
    if str(start := content.get("init_lora_weights")).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"init_lora_weights is {start!r}, which changes the base's weights too; save the adapter with PEFT's "
            "path_initial_model_for_weight_conversion, or set it to true if your base has the changed weights"
        )
