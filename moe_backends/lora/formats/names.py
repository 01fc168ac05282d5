"""Parsing an adapter's tensor names: which belong to routed experts, and to which projection."""

import difflib
import functools
import re
from dataclasses import dataclass

from moe_backends.checkpoints.names import is_shared, layer_number

PREFIX = "base_model.model."
PROJ_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj", "gate_up": "gate_up_proj"}
W_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
ROLES = {name: role for names in (PROJ_NAMES, W_NAMES) for role, name in names.items()}

_EXPERT = re.compile(
    rf"(?P<block>.+)\.experts(?:(?:\.(?P<expert>0|[1-9][0-9]{{0,5}}))?\.(?P<leaf>{'|'.join(ROLES)})"
    r"|\.(?P<inner>base_layer))?\.lora_(?P<side>[AB])\.weight"
)
# Unsloth's gpt-oss has a list of linear modules for each projection.
_LISTED = re.compile(
    r"(?P<block>.+)\.experts\.(?P<leaf>gate_up_proj|down_proj)s\.(?P<expert>0|[1-9][0-9]{0,5})\.lora_(?P<side>[AB])\.weight"
)
_OTHER = re.compile(r"(?P<module>.+?)(?:\.base_layer)*\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_ROUTED = re.compile(rf"layers\.\d+\.(?!mlps\.).*\.\d+\.(?:{'|'.join(ROLES)})\.|moe\.(?:in|out)put_linear\.")


@dataclass(frozen=True)
class ExpertName:
    """The parts of an expert tensor's name.

    Attributes:
        leaf: The projection's module name. In a fused layout it is "base_layer" or empty.
        side: "A" or "B".
        is_listed: It is in Unsloth's layout for gpt-oss, where the expert's number follows the projection's name.
    """

    layer: int
    block: str
    expert: int | None
    leaf: str
    side: str
    is_listed: bool = False

    def module(self, expert: int | None) -> str:
        """Return the name by which the adapter's config knows this projection of `expert`."""
        parts = (f"{self.leaf}s", expert) if self.is_listed else (expert, self.leaf)
        return ".".join(str(part) for part in (self.block, "experts", *parts) if part is not None)


def expert_name(name: str) -> ExpertName | None:
    name = name.removeprefix(PREFIX)
    match = _EXPERT.fullmatch(name) or _LISTED.fullmatch(name)
    if not match or (layer := layer_number(f"{match['block']}.experts")) is None:
        return None
    expert = int(match["expert"]) if match["expert"] else None
    leaf = match["leaf"] or match["inner"] or ""
    return ExpertName(layer, match["block"], expert, leaf, match["side"], match.re is _LISTED)


def seems_routed(name: str) -> bool:
    """Return whether a name looks like a routed expert's, even if misspelt, so that it is not silently skipped."""
    parts = name.split(".")
    if "experts" in parts:
        return True
    return not any(map(is_shared, parts)) and (any(map(_is_like_experts, parts)) or bool(_ROUTED.search(name)))


@functools.lru_cache(maxsize=1024)
def _is_like_experts(part: str) -> bool:
    return difflib.SequenceMatcher(None, part.lower(), "experts").ratio() > 0.8


def other_factor(name: str) -> tuple[str, str] | None:
    """Return the module's name and "A" or "B", or None if the tensor is not a LoRA factor."""
    match = _OTHER.fullmatch(name.removeprefix(PREFIX))
    return (match["module"], match["side"]) if match else None


def full_block(layer: int, name: str) -> str:
    """Return the block's full module name in `layer`. A name with no layer index is put under `model.layers`."""
    found = layer_number(f"{name}.experts")
    if found is None:
        return f"model.layers.{layer}.{name}"
    return name if found == layer else name.replace(f"layers.{found}", f"layers.{layer}", 1)
