"""Identifying an adapter's base model: from the caller's choice, or from the adapter's config with no network."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_backends.base.storage import read_json, user_path
from moe_backends.checkpoints.families import FAMILIES
from moe_backends.checkpoints.files import find_file
from moe_backends.checkpoints.keys import EXPERTS, LATENT
from moe_backends.checkpoints.model_config import ModelConfig

_BRANDS = {re.split(r"[\d_]|moe", family)[0] for family in FAMILIES} - {"af", "hy", "ol", "flex"}


@dataclass(frozen=True)
class BaseModel:
    """What is known about the base model. None means unknown. `family` is a key of `FAMILIES`.

    `hidden_size` is the width of the routed experts' input, so for latent experts it is the latent one.
    """

    family: str | None = None
    hidden_size: int | None = None
    num_logical_experts: int | None = None

    @property
    def interleaved(self) -> bool | None:
        return FAMILIES[self.family].interleaved if self.family else None

    @property
    def gated(self) -> bool | None:
        return FAMILIES[self.family].activation != "relu2" if self.family else None

    @property
    def peft_transposes(self) -> bool:
        """Whether PEFT factors the transposed update, because the experts are [E, K, N] and do not declare it."""
        return self.family == "llama4"


def given_base(base: str | os.PathLike[str]) -> BaseModel:
    return _from_config(find_file(base, "config.json"))


def find_base(config: Mapping[str, Any]) -> BaseModel:
    """Infer the base model from an adapter's config, and from the base's config.json if that is on this machine."""
    local = _from_local_files(str(config.get("base_model_name_or_path") or ""))
    family = _family_in(_class_name(config)) or local.family or named_base(config).family
    return BaseModel(family, local.hidden_size, local.num_logical_experts)


def named_base(config: Mapping[str, Any]) -> BaseModel:
    """Infer the base model from the names in an adapter's config alone, so that every machine gets the same result."""
    parts = re.split(r"[/\\]", str(config.get("base_model_name_or_path") or "").rstrip("/\\"))
    name = next((part for part in parts if part.startswith("models--")), parts[-1])  # a folder of the hub's cache
    return BaseModel(_family_in(_class_name(config)) or _family_named(name))


def _class_name(config: Mapping[str, Any]) -> str:
    mapping = config.get("auto_mapping")
    return str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""


def _family_named(name: str) -> str | None:
    """Return the family in a model's name, or None if it has two brands, as the name of a distilled model does."""
    return _family_in(name) if sum(brand in name.lower().replace("gptq", "") for brand in _BRANDS) < 2 else None


def _family_in(name: str) -> str | None:
    letters = re.sub(r"[\W_]", "", name.lower())
    if re.search(r"qwen3\d+ba\d+b", letters):  # such as Qwen3-30B-A3B
        return "qwen3_moe"
    return max((family for family in FAMILIES if family.replace("_", "") in letters), key=len, default=None)


def _from_local_files(name: str) -> BaseModel:
    """Read the base's config.json from a folder or the hub's cache. If that fails, the base is unknown."""
    from huggingface_hub import try_to_load_from_cache

    if not name:
        return BaseModel()
    try:
        folder = user_path(name)
        path = str(folder / "config.json") if folder.is_dir() else try_to_load_from_cache(name, "config.json")
        return _from_config(Path(path)) if isinstance(path, str) else BaseModel()
    except (OSError, RuntimeError, TypeError, ValueError):
        return BaseModel()


def _from_config(config: Path) -> BaseModel:
    keys = ModelConfig(config, config, read_json(config), None).keys
    width = LATENT if keys.first_present(LATENT) else ("hidden_size",)
    sizes = (keys.get(aliases, None) or None for aliases in (width, EXPERTS))
    return BaseModel(family_of(keys.get_anywhere("model_type")), *sizes)


def family_of(model_type: object) -> str | None:
    return family if (family := str(model_type).removesuffix("_text")) in FAMILIES else None
