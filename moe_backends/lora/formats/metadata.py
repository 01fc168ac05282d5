"""The metadata that PEFT's config cannot express, stored under the key "moe_backends" in adapter_config.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from moe_backends.base.checks import FLOATS, check_choice, check_int, check_type

KEY, _VERSION = "moe_backends", 1
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


@dataclass(frozen=True)
class Original:
    """A module's rank, its scale and the dtype of its B, before they were changed to suit a layout."""

    rank: int
    scale: float
    dtype: str

    def __post_init__(self) -> None:
        check_int("rank", self.rank, 1)
        check_scale("scale", self.scale)
        check_choice("dtype", self.dtype, _DTYPES)

    @classmethod
    def of(cls, rank: int, scale: float, b: torch.Tensor) -> Self:
        return cls(rank, scale, str(b.dtype).removeprefix("torch."))

    def restore(self, b: torch.Tensor, scale: float) -> torch.Tensor:
        """Return the original B, given the B that was stored with `scale`."""
        return (b.double() * (scale / self.scale if self.scale else 1)).to(_DTYPES[self.dtype])


@dataclass(frozen=True)
class Metadata:
    """Facts that make a conversion reversible. The field names are the keys in the file. None means unknown.

    Attributes:
        interleaved: Gate and up rows alternate in the base model's fused weights.
        gated: The base model's experts have a gate projection.
        order_is_guessed: Gate and up were split on the guess that they are not interleaved.
        is_concatenated: The base model was unknown, so gate's rows were written before up's, whatever its own order.
        originals: Keyed by module. A block's experts are `experts.gate`, `experts.up` and `experts.down`.
        partial_blocks: The blocks that may have more experts than the file contains.
    """

    interleaved: bool | None = None
    gated: bool | None = None
    order_is_guessed: bool = False
    is_concatenated: bool = False
    originals: Mapping[str, Original] = field(default_factory=dict)
    partial_blocks: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if (content := config.get(KEY)) is None:
            return cls()
        check_type(KEY, content, dict)
        if content.get("version") != _VERSION:
            raise ValueError(f"{KEY} has version {content.get('version')!r}; this release reads version {_VERSION}")
        for name in ("interleaved", "gated", "order_is_guessed", "is_concatenated"):
            check_choice(f"{KEY}.{name}", content.get(name), (True, False, None))
        check_type(f"{KEY}.originals", content.get("originals", {}), dict)
        originals = {module: Original(**entry) for module, entry in content.get("originals", {}).items()}
        is_guessed, is_concatenated = bool(content.get("order_is_guessed")), bool(content.get("is_concatenated"))
        check_type(f"{KEY}.partial_blocks", partial := content.get("partial_blocks", []), list)
        return cls(content.get("interleaved"), content.get("gated"), is_guessed, is_concatenated, originals, partial)

    def to_config(self) -> dict[str, Any]:
        return {KEY: {"version": _VERSION, **asdict(self)}}


def check_scale(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError(f"{name} must be a finite number, got {value!r}")
