"""Finding the format of stored matrices, from the checkpoint's quantization config and from their tensors."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import torch

from moe_backends.base.checks import FLOATS
from moe_backends.checkpoints.decoders import has_activation_order, has_input_scale
from moe_backends.checkpoints.module_format import Decoded, Expanded, ModuleFormat
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization, simplest
from moe_backends.quantization.packing import Matrix, dequantize
from moe_backends.quantization.repack import common_integer_format, widen

_SCALE_KEYS = ("scales", "weight_scale", "weight_scale_inv")
_SECOND_SCALE_KEYS = ("weight_scale_second", "weight_scale_2")  # the product of two scales needs float32


class FormatResolver:
    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme = scheme

    def format_of(self, stored: StoredMatrix) -> ModuleFormat | Expanded | None:
        """Return the matrix's format and decoder, or None if it is dense."""
        if stored.module.tensors.keys() <= {"weight", "bias"} and stored.dtype("weight") in FLOATS:
            return None
        if self._scheme is None:
            raise ValueError(
                f"{stored.where()} is quantized, but the checkpoint has no quantization config, or the file that "
                "holds it has not been downloaded"
            )
        if (found := self._scheme.format_of(stored.module.name)) is None:
            raise ValueError(f"{stored.where()} is quantized, but {self._scheme.path.name} gives it no format")
        return found

    def is_mixed(self, matrices: Sequence[StoredMatrix]) -> bool:
        return len(self._kinds(matrices)) > 1

    def expanded_from(self, matrices: Sequence[StoredMatrix]) -> str:
        """Return how these matrices are stored if no single format of a layer holds them all, and otherwise ""."""
        kinds = self._kinds(matrices)
        if kinds == {None} or self._packed_format(matrices):
            return ""
        names = sorted({kind.name if isinstance(kind, Quantization) else kind or "dense" for kind in kinds})
        return names[0] if len(kinds) == 1 else f"a mixture of {' and '.join(names)} matrices"

    def _kinds(self, matrices: Sequence[StoredMatrix]) -> set[Quantization | str | None]:
        found = map(self.format_of, matrices)
        return {each.quantization if isinstance(each, ModuleFormat) else each and each.name for each in found}

    def _packed_format(self, matrices: Sequence[StoredMatrix]) -> Quantization | None:
        """Return the format that holds all these matrices exactly, if they are quantized and there is one."""
        kinds = self._kinds(matrices)
        formats = [kind for kind in kinds if isinstance(kind, Quantization)]
        if len(formats) < len(kinds):
            return None
        if len(formats) == 1:
            return formats[0]
        own = (self.common_format([stored], None) for stored in matrices)
        return None if any(each and each.group_index for each in own) else common_integer_format(formats)

    def can_run_as(self, matrices: Sequence[StoredMatrix], wanted: Quantization | None) -> bool:
        """Return whether `wanted` only adds quantized activations to these matrices. That is NVFP4's two formats."""
        return wanted is not None and wanted.name == "w4a4-nvfp4" and self._kinds(matrices) == {Quantization("nvfp4")}

    def decode(self, stored: StoredMatrix, found: ModuleFormat, common: Quantization) -> Decoded:
        """Return the matrix in `common`, the `common_format` of its experts. It must be whole if those are mixed."""
        own = found.quantization
        is_same = (own.name, own.group_size, own.zero_points) == (common.name, common.group_size, common.zero_points)
        if is_same or own.name == "nvfp4":
            return found.decode(stored, common)
        return widen(found.decode(stored, own), own, common, stored.depth)

    def common_format(
        self, matrices: Sequence[StoredMatrix], requested: str | Quantization | None
    ) -> Quantization | None:
        """Return the format that holds these matrices, `requested` if they are dense, or None to expand them.

        The scale dtype and the group index come from the tensors, because the quantization config does not give them.
        """
        first, wanted = matrices[0], Quantization.of(requested)
        if source := self.expanded_from(matrices):
            if requested is not None:
                _refuse_requantizing(first, source, requested)
            return None
        if wanted and self.can_run_as(matrices, wanted):
            is_static = wanted.static_activations or any(map(has_input_scale, matrices))
            return dataclasses.replace(wanted, static_activations=is_static)
        quantization = declared = self._packed_format(matrices)
        if quantization is None:
            if wanted and wanted.static_activations:
                raise ValueError(f"{first.where()} is dense, so it has no input scale for static_activations")
            return wanted
        if "scale_dtype" in quantization.format.options:
            dtypes = {stored.dtype(key) for stored in matrices for key in _SCALE_KEYS if key in stored}
            is_half = dtypes in ({torch.bfloat16}, {torch.float16}) and not first.first_present(*_SECOND_SCALE_KEYS)
            quantization = dataclasses.replace(
                quantization,
                scale_dtype=dtypes.pop() if is_half else torch.float32,
                group_index=not self.is_mixed(matrices)
                and any(has_activation_order(stored, quantization) for stored in matrices),
            )
        if requested not in (None, quantization.name, quantization, declared):
            _refuse_requantizing(first, simplest(declared), requested)
        return quantization

    def read_dense(self, stored: StoredMatrix) -> torch.Tensor:
        """Return the whole matrix as floats, [rows, depth], dequantizing it if necessary."""
        found, quantization = self.format_of(stored), self.common_format([stored], None)
        if isinstance(found, Expanded):
            return found.read(stored)
        if found is None or quantization is None:
            return stored.read("weight", FLOATS, (stored.rows, stored.depth))
        return dequantize(quantization, Matrix(1, stored.rows, stored.depth), found.decode(stored, quantization))


def _refuse_requantizing(stored: StoredMatrix, current: object, requested: object) -> NoReturn:
    raise ValueError(
        f"{stored.where()} is already {current}, and requantizing it to {requested} would add to its error; leave "
        "quantization out, start from the dense checkpoint, or accept that error with requantize=True in load_model "
        "(--requantize in the quantize command)"
    )
