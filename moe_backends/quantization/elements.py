"""The low-precision element types: how to round to them, and how they are stored.

Rounding goes to the nearest value with ties to even. It saturates, and it keeps NaN. Two 4-bit values share a byte,
with the even column in the low nibble. An int4 is stored with an offset of 8.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLES = {"int4": range(-8, 8), "e2m1": (*_E2M1, *(-value for value in _E2M1))}
E8M0_BIAS = 127


@dataclass(frozen=True)
class Element:
    """One low-precision number type.

    Attributes:
        nearest: Rounds float32 values, which must be between `min` and `max`, to values that the type can represent.
        encode: Converts rounded float32 values to `storage`.
        decode: Converts `storage` back to float32.
    """

    bits: int
    storage: torch.dtype
    min: float
    max: float
    nearest: Callable[[torch.Tensor], torch.Tensor]
    encode: Callable[[torch.Tensor], torch.Tensor]
    decode: Callable[[torch.Tensor], torch.Tensor]

    def round(self, values: torch.Tensor) -> torch.Tensor:
        return self.nearest(values.clamp(self.min, self.max))


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Pack integers from 0 to 15, [..., n], into bytes [..., ceil(n / 2)]."""
    codes = F.pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_e8m0(codes: torch.Tensor) -> torch.Tensor:
    return _look_up("e8m0", codes)


def _nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitude = values.abs()
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    return (values / step).round() * step


def _encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitude = values.abs()
    return pack_nibbles(
        torch.minimum(torch.minimum(2 * magnitude, magnitude + 2), magnitude / 2 + 4) + 8 * (values < 0)
    )


def _look_up(name: str, codes: torch.Tensor) -> torch.Tensor:
    table = _table(name, codes.device)
    values = table.index_select(0, codes.flatten().int()).view(torch.float32)
    return values.view(*codes.shape[:-1], codes.shape[-1] * table.itemsize // 4)


@functools.cache
def _table(name: str, device: torch.device) -> torch.Tensor:
    """Return each byte's one or two float32 values, viewed as a single integer so that one load fetches them."""
    if name in _NIBBLES:
        pairs = [(low, high) for high in _NIBBLES[name] for low in _NIBBLES[name]]
        return torch.tensor(pairs, dtype=torch.float32, device="cpu").view(torch.int64).flatten().to(device)
    dtype = torch.float8_e4m3fn if name == "e4m3" else torch.float8_e8m0fnu
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().view(torch.int32).to(device)


ELEMENTS: Mapping[str, Element] = {
    "int8": Element(8, torch.int8, -128, 127, torch.round, lambda values: values.to(torch.int8), torch.Tensor.float),
    "int4": Element(
        4, torch.uint8, -8, 7, torch.round, lambda values: pack_nibbles(values + 8), functools.partial(_look_up, "int4")
    ),
    "e4m3": Element(
        8, torch.uint8, -448, 448,
        lambda values: values.to(torch.float8_e4m3fn).float(),
        lambda values: values.to(torch.float8_e4m3fn).view(torch.uint8),
        functools.partial(_look_up, "e4m3"),
    ),
    "e2m1": Element(4, torch.uint8, -6, 6, _nearest_e2m1, _encode_e2m1, functools.partial(_look_up, "e2m1")),
}  # fmt: skip
