"""The ways in which quantized weights reach a product, and the choice between them."""

from dataclasses import dataclass

import torch

from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Instructions:
    """What a device's matrix instructions take beyond 16-bit floats and int8, and how.

    Attributes:
        fp8: Their e4m3 type, if there is one. In `float8_e4m3fnuz` the same byte is worth half as much.
        has_mx: They take MX blocks with their scales.
        interleaved_words: As `words.Order.threads`.
        has_bfloat16_math: The other instructions add, multiply and round bfloat16.
    """

    fp8: torch.dtype | None = None
    has_mx: bool = False
    interleaved_words: int = 4
    has_bfloat16_math: bool = True


@dataclass(frozen=True)
class Method:
    """The defaults suit any layer on any device.

    Attributes:
        operand: The 8-bit type in which both sides meet the matrix instruction; uint8 for pairs of e2m1. With None
            the weights are expanded in registers.
        by_words: Unless it is 0, a GEMM unpacks whole words, and reads its rows reordered for this many threads.
        has_fp8: The device converts e4m3 by itself.
        block_scaled: The instruction applies both sides' MX scales.
        widens: Weights are expanded in float32, and integer instructions round them to bfloat16.
    """

    operand: torch.dtype | None = None
    by_words: int = 0
    has_fp8: bool = False
    block_scaled: bool = False
    widens: bool = False

    @classmethod
    def for_gemm(cls, spec: ExpertsSpec, packed: bool, instructions: Instructions) -> "Method":
        """The quickest one. `packed` is as in `Problem`."""
        quantization = spec.quantization
        if quantization is None or quantization.group_index or spec.dtype == torch.float32:
            return cls()
        inputs, operand = quantization.format.inputs, None
        is_regular = packed and spec.hidden_size % 32 == spec.intermediate_size % 32 == 0
        if inputs is not None and inputs.scale == "float":
            operand = torch.int8 if inputs.element == "int8" else instructions.fp8
        elif inputs is not None and instructions.has_mx and is_regular:
            return cls(torch.uint8 if inputs.element == "e2m1" else torch.float8_e4m3fn, block_scaled=True)
        is_whole = operand is not None and quantization.format.weights.element != "int4"
        widens = operand is None and spec.dtype == torch.bfloat16 and not instructions.has_bfloat16_math
        return cls(operand, instructions.interleaved_words if is_regular and not is_whole else 0, widens=widens)

    @classmethod
    def for_vectors(cls, instructions: Instructions) -> "Method":
        return cls(has_fp8=instructions.fp8 == torch.float8_e4m3fn)
