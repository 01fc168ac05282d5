"""Finding the format of stored matrices, from the checkpoint's quantization config and from their tensors."""

import dataclasses
from collections.abc import Sequence

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.decoders import has_activation_order
from moe_backends.checkpoints.schemes import ModuleFormat, Scheme
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization, simplest
from moe_backends.quantization.packing import Matrix, dequantize

_SCALE_KEYS = ("scales", "weight_scale", "weight_scale_second")


class FormatResolver:
    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme = scheme

    def format_of(self, stored: StoredMatrix) -> ModuleFormat | None:
        """Return the matrix's format and decoder, or None if it is dense."""
        if stored.module.tensors.keys() <= {"weight", "bias"} and stored.dtype("weight") in FLOATS:
            return None
        if self._scheme is None:
            raise ValueError(
                f"{stored.where()} is quantized, but the checkpoint has no quantization config, or the file that "
                "holds it has not been downloaded"
            )
        return self._scheme.format_of(stored.module.name)

    def common_format(
        self, matrices: Sequence[StoredMatrix], requested: str | Quantization | None
    ) -> Quantization | None:
        """Return the format that these matrices share, or `requested` if they are dense.

        The scale dtype and the group index come from the tensors, because the quantization config does not give them.
        """
        formats = [found and found.quantization for found in map(self.format_of, matrices)]
        first, quantization, wanted = matrices[0], formats[0], Quantization.of(requested)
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
            is_half = dtypes in ({torch.bfloat16}, {torch.float16}) and "weight_scale_second" not in first
            quantization = dataclasses.replace(
                quantization,
                scale_dtype=dtypes.pop() if is_half else torch.float32,
                group_index=any(has_activation_order(stored, quantization) for stored in matrices),
            )
        if requested not in (None, quantization.name, quantization, formats[0]):
            raise ValueError(
                f"{first.where()} is already {simplest(formats[0])}, and requantizing it to {requested} would add "
                "to its error; leave quantization out, start from the dense checkpoint, or accept that error with "
                "requantize=True in load_model (--requantize in the quantize command)"
            )
        return quantization

    def read_dense(self, stored: StoredMatrix) -> torch.Tensor:
        """Return the whole matrix as floats, [rows, depth], dequantizing it if necessary."""
        module_format, quantization = self.format_of(stored), self.common_format([stored], None)
        if module_format is None or quantization is None:
            return stored.read("weight", FLOATS, (stored.rows, stored.depth))
        return dequantize(
            quantization, Matrix(1, stored.rows, stored.depth), module_format.decode(stored, quantization)
        )
