"""What a quantization config says about one module: the format of its matrix, and how to read it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from moe_backends.base.checks import INTEGERS
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.elements import ELEMENTS
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.packing import Matrix, dequantize

Decoded = dict[str, torch.Tensor]
Decoder = Callable[[StoredMatrix, Quantization], Decoded]
Sizes = Callable[[StoredMatrix], tuple[int, int]]
"""Infers a matrix's rows and columns from its tensors. Outside the MoE blocks, no config gives them."""

_Value = TypeVar("_Value")


class Settings(dict[str, Any]):
    """The content of a quantization config."""

    def memo(self, name: str, build: Callable[[], _Value]) -> _Value:
        """Return the result of the first `build` of this name. A config may list every module, so it needs indices."""
        if name not in vars(self):
            vars(self)[name] = build()
        return vars(self)[name]


class ModuleFormat(NamedTuple):
    """A format that a layer holds packed. Without `own_sizes`, each row of the stored weights is one of the matrix."""

    quantization: Quantization
    decode: Decoder
    own_sizes: Sizes | None = None

    def sizes(self, stored: StoredMatrix) -> tuple[int, int]:
        if self.own_sizes is not None:
            return self.own_sizes(stored)
        if "weight_shape" in stored:
            rows, depth = stored.read("weight_shape", INTEGERS, (2,)).tolist()
            return rows, depth
        key = stored.first_present("weight_packed") or "weight"
        (rows, entries), bits = stored.shape(key), ELEMENTS[self.quantization.format.weights.element].bits
        return rows, entries * 8 * stored.dtype(key).itemsize // bits


class Expanded(NamedTuple):
    """A format that no layer holds. `read` returns the whole matrix as floats, and `name` is for the user."""

    name: str
    read: Callable[[StoredMatrix], torch.Tensor]
    sizes: Sizes


def expanding(name: str, packed: ModuleFormat) -> Expanded:
    """Return the format for weights that are stored as in `packed`, but whose inputs must not be quantized."""

    def read(stored: StoredMatrix) -> torch.Tensor:
        matrix = Matrix(1, stored.rows, stored.depth)
        return dequantize(packed.quantization, matrix, packed.decode(stored, packed.quantization))

    return Expanded(name, read, packed.sizes)
