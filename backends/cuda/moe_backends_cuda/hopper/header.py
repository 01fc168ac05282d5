"""Writing `plan.h`, the types and constants for which a native kernel is compiled."""

from collections.abc import Mapping

import torch

from moe_backends.config import Activation

Constants = Mapping[str, int | float | str]
"""Values by name. A string is a member of an enum, and its name is preceded by that of the enum."""

_TYPES = {
    torch.bfloat16: "cutlass::bfloat16_t",
    torch.float16: "cutlass::half_t",
    torch.float32: "float",
    torch.float8_e4m3fn: "cutlass::float_e4m3_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
}


def header(source: str, types: Mapping[str, torch.dtype], constants: Constants) -> str:
    """Return the text of `plan.h` for the kernel in the file `source`."""
    lines = [f"// {source}", *(f"using {name} = {_TYPES[dtype]};" for name, dtype in types.items())]
    return "\n".join([*lines, *(f"constexpr {_definition(*each)};" for each in constants.items()), ""])


def activation_constants(activation: Activation | None) -> dict[str, int | float | str]:
    limit, alpha = (activation.limit, activation.alpha) if activation else (None, None)
    name = activation.name if activation else "none"
    return {
        "Activation ACTIVATION": name,
        "HAS_LIMIT": limit is not None,
        "LIMIT": float(limit or 0),
        "ALPHA": float(alpha or 0),
    }


def _definition(name: str, value: int | float | str) -> str:
    if isinstance(value, str):
        return f"{name} = {name.split()[0]}::{value}"
    if isinstance(value, float):
        return f"float {name} = {min(value, torch.finfo(torch.float32).max).hex()}"
    return f"{type(value).__name__} {name} = {str(value).lower()}"
