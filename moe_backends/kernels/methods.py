"""The ways in which quantized weights reach a product, and the choice between them."""

from dataclasses import dataclass

import torch

from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Method:
    """The defaults suit any layer on any device.

    Attributes:
        operand: The 8-bit type in which both sides meet the matrix instruction. With None the weights are
            expanded in registers.
        by_words: A GEMM unpacks whole words, and reads its rows reordered.
        has_fp8: The device converts e4m3 by itself.
    """

    operand: torch.dtype | None = None
    by_words: bool = False
    has_fp8: bool = False

    @classmethod
    def for_gemm(cls, spec: ExpertsSpec, packed: bool, fp8: torch.dtype | None) -> "Method":
        """The quickest one on a device whose e4m3 type is `fp8`. `packed` is as in `Problem`."""
        quantization = spec.quantization
        if quantization is None or quantization.group_index or spec.dtype == torch.float32:
            return cls()
        inputs, operand = quantization.format.inputs, None
        if inputs is not None and inputs.scale == "float":
            operand = torch.int8 if inputs.element == "int8" else fp8
        is_whole = operand is not None and quantization.format.weights.element != "int4"
        return cls(operand, packed and not is_whole and spec.hidden_size % 32 == spec.intermediate_size % 32 == 0)
