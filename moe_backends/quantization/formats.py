"""The table of quantization formats and their options. A format's name fixes its numerics on every device."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import torch

from moe_backends.base.checks import check_choice, check_int, check_type


@dataclass(frozen=True)
class QuantArgs:
    """How one matrix is quantized: its element type, the groups that share a scale, and the type of the scales.

    Attributes:
        element: "int8", "int4", "e4m3" or "e2m1".
        group_size: Columns in a group; "channel" for a whole row, or "tensor" for the whole matrix.
        scale: "float"; "e8m0", a power of two; or "e4m3", which is multiplied by one float32 for the whole matrix.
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
    """One entry of `FORMATS`.

    Attributes:
        inputs: How each projection's input is quantized, or None for a weight-only format.
        options: The fields of `Quantization` that may be set for this format.
    """

    weights: QuantArgs
    inputs: QuantArgs | None = None
    options: tuple[str, ...] = ()


_INTEGER_OPTIONS = ("group_size", "zero_points", "scale_dtype", "group_index")
_FP8, _INT8 = QuantArgs("e4m3", "channel"), QuantArgs("int8", "channel")
_MXFP8, _MXFP4 = QuantArgs("e4m3", 32, "e8m0"), QuantArgs("e2m1", 32, "e8m0")
_NVFP4 = QuantArgs("e2m1", 16, "e4m3")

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
    "nvfp4": Format(_NVFP4),
    "w4a4-nvfp4": Format(_NVFP4, _NVFP4, ("static_activations",)),
}
_FLAGS = ("zero_points", "static_activations", "group_index")


@dataclass(frozen=True)
class Quantization:
    """A format with its options. Wherever one is accepted, a format's name alone stands for its default options.

    Attributes:
        group_size: For "w8a16", "w4a16" and "w4a8", a multiple of 32 or "channel". For "w8a8-fp8", "channel" or
            "tensor".
        zero_points: Each group of integers has a zero point.
        static_activations: For "w8a8-fp8": each expert has a calibrated input scale, not a dynamic one per token.
            For "w4a4-nvfp4": each expert has a calibrated global scale for its input, which is otherwise 1.
        scale_dtype: The dtype of an integer format's scales. It lets a checkpoint's scales be kept exactly.
        group_index: Each column stores the index of its group, like `g_idx` in GPTQ with activation order.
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
            self._resolve_option(flag, False)
        self._resolve_option("group_size", self.format.weights.group_size)
        if self.name == "w8a8-fp8":
            check_choice("group_size", self.group_size, ["channel", "tensor"])
        elif "group_size" in self.format.options and self.group_size != "channel":
            check_int('group_size, unless it is "channel",', self.group_size, 32)
            if isinstance(self.group_size, int) and self.group_size % 32:
                raise ValueError(f"group_size must be a multiple of 32, got {self.group_size}")
        has_group_scales = "scale_dtype" in self.format.options and self.group_size != "channel"
        self._resolve_option("scale_dtype", torch.bfloat16 if has_group_scales else torch.float32)
        check_choice("scale_dtype", self.scale_dtype, [torch.bfloat16, torch.float16, torch.float32])

    def _resolve_option(self, option: str, default: object) -> None:
        """Fill in the default of an unset option. Raise if an option is set that the format does not have."""
        if getattr(self, option) is None:
            object.__setattr__(self, option, default)
        elif getattr(self, option) != default and option not in self.format.options:
            supported = ", ".join(name for name, known in FORMATS.items() if option in known.options)
            raise ValueError(f"quantization {self.name!r} takes no {option}; these do: {supported}")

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
        """Return how many columns share a scale in a row of `depth` columns. The last group may have fewer."""
        return min(self.group_size, depth) if isinstance(self.group_size, int) else depth


def simplest(quantization: str | Quantization | None) -> str | Quantization | None:
    """Return the normal form, so that equal settings compare equal: the name alone, unless an option is set."""
    full = Quantization.of(quantization)
    return full.name if full is not None and full == Quantization(full.name) else full
