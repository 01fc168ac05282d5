"""The model that an adapter was trained on: as the caller names it, or as far as its config tells with no network."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_backends.base.checks import check_int
from moe_backends.base.storage import read_json
from moe_backends.checkpoints.families import FAMILIES
from moe_backends.checkpoints.files import find_file
from moe_backends.checkpoints.keys import EXPERTS, ConfigKeys

_MAKES = {re.split(r"[\d_]|moe", family)[0] for family in FAMILIES} - {"af", "hy", "ol", "flex"}


@dataclass(frozen=True)
class BaseModel:
    """None means unknown. `family` is a key of `FAMILIES`."""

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
    def misleads_peft(self) -> bool:
        """Its experts are [E, K, N] without saying so, so today's PEFT factors the transpose of their update."""
        return self.family == "llama4"


def given_base(base: str | os.PathLike[str]) -> BaseModel:
    return _described(find_file(base, "config.json"))


def find_base(config: Mapping[str, Any]) -> BaseModel:
    stored = _stored(str(config.get("base_model_name_or_path") or ""))
    family = _family_in(_class_name(config)) or stored.family or named_base(config).family
    return BaseModel(family, stored.hidden_size, stored.num_logical_experts)


def named_base(config: Mapping[str, Any]) -> BaseModel:
    """The part that is the same on every machine."""
    parts = re.split(r"[/\\]", str(config.get("base_model_name_or_path") or "").rstrip("/\\"))
    name = next((part for part in parts if part.startswith("models--")), parts[-1])  # a folder of the hub's cache
    return BaseModel(_family_in(_class_name(config)) or _family_named(name))


def _class_name(config: Mapping[str, Any]) -> str:
    mapping = config.get("auto_mapping")
    return str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""


def _family_named(name: str) -> str | None:
    """A name with two makes in it, as a distilled model has, tells nothing."""
    return _family_in(name) if sum(make in name.lower().replace("gptq", "") for make in _MAKES) < 2 else None


def _family_in(name: str) -> str | None:
    letters = re.sub(r"[\W_]", "", name.lower())
    if re.search(r"qwen3\d+ba\d+b", letters):  # such as Qwen3-30B-A3B
        return "qwen3_moe"
    return max((family for family in FAMILIES if family.replace("_", "") in letters), key=len, default=None)


def _stored(name: str) -> BaseModel:
    """From a folder or the hub's cache. A base that cannot be read is just unknown."""
    from huggingface_hub import try_to_load_from_cache

    if not name:
        return BaseModel()
    try:
        folder = Path(name).expanduser()
        path = str(folder / "config.json") if folder.is_dir() else try_to_load_from_cache(name, "config.json")
        return _described(Path(path)) if isinstance(path, str) else BaseModel()
    except (OSError, RuntimeError, TypeError, ValueError):
        return BaseModel()


def _described(config: Path) -> BaseModel:
    keys = ConfigKeys(read_json(config), None)
    sizes = (keys.get(aliases, None, check_int, 1) for aliases in (("hidden_size",), EXPERTS))
    return BaseModel(family_of(keys.get_anywhere("model_type")), *sizes)


def family_of(model_type: object) -> str | None:
    return family if (family := str(model_type).removesuffix("_text")) in FAMILIES else None
