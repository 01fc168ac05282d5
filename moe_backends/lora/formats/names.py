"""Which of an adapter's tensors belong to routed experts, and what each is."""

import difflib
import functools
import re
from dataclasses import dataclass

from moe_backends.checkpoints.names import is_shared, layer_number

PREFIX = "base_model.model."
WORDED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj", "gate_up": "gate_up_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
ROLES = {name: role for names in (WORDED, NUMBERED) for role, name in names.items()}

_EXPERT = re.compile(
    rf"(?P<block>.+)\.experts(?:(?:\.(?P<expert>0|[1-9][0-9]{{0,5}}))?\.(?P<leaf>{'|'.join(ROLES)})"
    r"|\.(?P<inner>base_layer))?\.lora_(?P<side>[AB])\.weight"
)
_OTHER = re.compile(r"(?P<module>.+?)(?:\.base_layer)*\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_ROUTED = re.compile(rf"layers\.\d+\.(?!mlps\.).*\.\d+\.(?:{'|'.join(ROLES)})\.|moe\.(?:in|out)put_linear\.")


@dataclass(frozen=True)
class ExpertName:
    """`leaf` is a projection's name, or in a fused layout "base_layer" or nothing. `side` is "A" or "B"."""

    layer: int
    block: str
    expert: int | None
    leaf: str
    side: str


def expert_name(name: str) -> ExpertName | None:
    match = _EXPERT.fullmatch(name.removeprefix(PREFIX))
    if not match or (layer := layer_number(f"{match['block']}.experts")) is None:
        return None
    expert = int(match["expert"]) if match["expert"] else None
    return ExpertName(layer, match["block"], expert, match["leaf"] or match["inner"] or "", match["side"])


def seems_routed(name: str) -> bool:
    """Also when it is misspelt, so that it is not passed over as another module's."""
    parts = name.split(".")
    if "experts" in parts:
        return True
    return not any(map(is_shared, parts)) and (any(map(_is_like_experts, parts)) or bool(_ROUTED.search(name)))


@functools.lru_cache(maxsize=1024)
def _is_like_experts(part: str) -> bool:
    return difflib.SequenceMatcher(None, part.lower(), "experts").ratio() > 0.8


def other_factor(name: str) -> tuple[str, str] | None:
    """The module and the side, if the tensor is a LoRA factor."""
    match = _OTHER.fullmatch(name.removeprefix(PREFIX))
    return (match["module"], match["side"]) if match else None


def full_block(layer: int, name: str) -> str:
    """A name that does not say its layer is taken to be inside transformers' `model.layers`."""
    found = layer_number(f"{name}.experts")
    if found is None:
        return f"model.layers.{layer}.{name}"
    return name if found == layer else name.replace(f"layers.{found}", f"layers.{layer}", 1)
