"""What each format is. A name fixes the numerics on every device."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import torch

from moe_backends.base.checks import check_choice, check_int, check_type


@dataclass(frozen=True)
class QuantArgs:
    """How a matrix is cut into groups that share a scale, and what its values and scales are.

    Attributes:
        element: "int8", "int4", "e4m3" or "e2m1".
        group_size: Columns in a group; "channel" for a whole row, or "tensor" for the whole matrix.
        scale: "float"; "e8m0", a power of two; or "e4m3", times one float32 for the matrix.
        group_rows: Rows in a group.
    """

    element: str
    group_size: int | str
    scale: str = "float"
    group_rows: int = 1


Grid = QuantArgs
"""The name of `QuantArgs` in release 0.1.0."""


@dataclass(frozen=True)
class Format:
    """`inputs` is how each projection's input is rounded, if it is. `options` are the fields that may be set."""

    weights: QuantArgs
    inputs: QuantArgs | None = None
    options: tuple[str, ...] = ()


_INTEGER_OPTIONS = ("group_size", "zero_points", "scale_dtype", "group_index")
_FP8, _INT8 = QuantArgs("e4m3", "channel"), QuantArgs("int8", "channel")
_MXFP8, _MXFP4 = QuantArgs("e4m3", 32, "e8m0"), QuantArgs("e2m1", 32, "e8m0")

FORMATS: Mapping[str, Format] = {
    "fp8-block": Format(QuantArgs("e4m3", 128, group_rows=128), QuantArgs("e4m3", 128)),
    "w8a8-fp8": Format(_FP8, _FP8, ("group_size", "static_activations")),
    "w8a8-int8": Format(_INT8, _INT8),
    "w8a16": Format(QuantArgs("int8", 128), None, _INTEGER_OPTIONS),
    "w4a16": Format(QuantArgs("int4", 128), None, _INTEGER_OPTIONS),
    "w4a8": Format(QuantArgs("int4", 128), _INT8, _INTEGER_OPTIONS),
    "mxfp8": Format(_MXFP8, _MXFP8),
    "mxfp4": Format(_MXFP4),
    "w4a4-mxfp4": Format(_MXFP4, _MXFP4),
    "nvfp4": Format(QuantArgs("e2m1", 16, "e4m3")),
}
_FLAGS = ("zero_points", "static_activations", "group_index")


@dataclass(frozen=True)
class Quantization:
    """A format with its options. Where the defaults will do, its name alone is accepted too.

    Attributes:
        group_size: For "w8a16", "w4a16" and "w4a8", a multiple of 32 or "channel". For "w8a8-fp8", "channel" or
            "tensor".
        zero_points: Each group of integers has a zero point.
        static_activations: For "w8a8-fp8": each expert's inputs have a loaded scale, not one for each token.
        scale_dtype: Of the integer formats' group scales, so that a checkpoint's own are kept exactly.
        group_index: Each column names its group, as in GPTQ's activation order.
    """

    name: str
    _: KW_ONLY
    group_size: int | str | None = None
    zero_points: bool = False
    static_activations: bool = False
    scale_dtype: torch.dtype | None = None
    group_index: bool = False

    def __post_init__(self) -> None:
        check_choice("quantization", self.name, FORMATS)
        for flag in _FLAGS:
            check_type(flag, getattr(self, flag), bool)
            self._settle(flag, False)
        self._settle("group_size", self.format.weights.group_size)
        if self.name == "w8a8-fp8":
            check_choice("group_size", self.group_size, ["channel", "tensor"])
        elif "group_size" in self.format.options and self.group_size != "channel":
            check_int('group_size, unless it is "channel",', self.group_size, 32)
            if isinstance(self.group_size, int) and self.group_size % 32:
                raise ValueError(f"group_size must be a multiple of 32, got {self.group_size}")
        has_many_scales = "scale_dtype" in self.format.options and self.group_size != "channel"
        self._settle("scale_dtype", torch.bfloat16 if has_many_scales else torch.float32)
        check_choice("scale_dtype", self.scale_dtype, [torch.bfloat16, torch.float16, torch.float32])

    def _settle(self, option: str, default: object) -> None:
        if getattr(self, option) is None:
            object.__setattr__(self, option, default)
        elif getattr(self, option) != default and option not in self.format.options:
            takers = ", ".join(name for name, known in FORMATS.items() if option in known.options)
            raise ValueError(f"quantization {self.name!r} takes no {option}; these do: {takers}")

    @classmethod
    def of(cls, quantization: "str | Quantization | None") -> "Quantization | None":
        return quantization if quantization is None or isinstance(quantization, cls) else cls(quantization)  # type: ignore[arg-type]

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def features(self) -> frozenset[str]:
        return frozenset({f"quantization={self.name}", *(flag for flag in _FLAGS if getattr(self, flag))})

    def group_width(self, depth: int) -> int:
        """Columns that share a scale, in rows of `depth`. The last group may have fewer."""
        return min(self.group_size, depth) if isinstance(self.group_size, int) else depth


def simplest(quantization: str | Quantization | None) -> str | Quantization | None:
    """One spelling for each: the name, unless an option is set."""
    full = Quantization.of(quantization)
    return full.name if full is not None and full == Quantization(full.name) else full
