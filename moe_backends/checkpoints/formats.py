"""The format that stored matrices have, by the checkpoint's description and by their own tensors."""

import dataclasses
from collections.abc import Sequence

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.decoders import is_out_of_order
from moe_backends.checkpoints.schemes import Reading, Scheme
from moe_backends.checkpoints.stored import Stored
from moe_backends.quantization.formats import Quantization, simplest
from moe_backends.quantization.packing import Matrix, dequantize

_SCALE_KEYS = ("scales", "weight_scale", "weight_scale_second")


class Formats:
    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme = scheme

    def reading(self, stored: Stored) -> Reading | None:
        """None for a dense matrix."""
        if stored.module.tensors.keys() <= {"weight", "bias"} and stored.dtype("weight") in FLOATS:
            return None
        if self._scheme is None:
            raise ValueError(f"{stored.where()} is quantized, but the checkpoint does not describe its quantization")
        return self._scheme.reading(stored.module.name)

    def settle(self, matrices: Sequence[Stored], asked: str | Quantization | None) -> Quantization | None:
        """The one format of these matrices, with what only their tensors tell."""
        formats = [reading and reading.quantization for reading in map(self.reading, matrices)]
        first, quantization, wanted = matrices[0], formats[0], Quantization.of(asked)
        for stored, other in zip(matrices, formats, strict=True):
            if other != quantization:
                raise ValueError(
                    f"{stored.where()} is {simplest(other) or 'dense'} but {first.module.name} is "
                    f"{simplest(quantization) or 'dense'}; the experts of a layer must share one format"
                )
        if quantization is None:
            if wanted and wanted.static_activations:
                raise ValueError(f"{first.where()} is dense, so it has no input scale for static_activations")
            return wanted
        if "scale_dtype" in quantization.format.options:
            dtypes = {stored.dtype(key) for stored in matrices for key in _SCALE_KEYS if key in stored}
            is_narrow = dtypes in ({torch.bfloat16}, {torch.float16}) and "weight_scale_second" not in first
            quantization = dataclasses.replace(
                quantization,
                scale_dtype=dtypes.pop() if is_narrow else torch.float32,
                group_index=any(is_out_of_order(stored, quantization) for stored in matrices),
            )
        if asked not in (None, quantization.name, quantization, formats[0]):
            raise ValueError(
                f"{first.where()} is already {simplest(formats[0])}, and rounding it again to {asked} would add "
                "to its error; leave quantization out, or start from the dense checkpoint"
            )
        return quantization

    def expand(self, stored: Stored) -> torch.Tensor:
        """[rows, depth] in floats."""
        reading, quantization = self.reading(stored), self.settle([stored], None)
        if reading is None or quantization is None:
            return stored.read("weight", FLOATS, (stored.rows, stored.depth))
        return dequantize(quantization, Matrix(1, stored.rows, stored.depth), reading.decode(stored, quantization))
