"""The ways to multiply quantized weights, and the choice between them."""

from dataclasses import dataclass

import torch

from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Instructions:
    """What a device's instruction set supports, beyond MMAs on 16-bit floats and int8.

    Attributes:
        fp8: The MMA's e4m3 type, if it has one. In `float8_e4m3fnuz` the same byte has half the value.
        has_mx: The MMA takes MX blocks with their scales.
        unpack_threads: The value of `unpack.KPermutation.threads` that matches the MMA's operand layout.
        has_bfloat16_math: The device adds, multiplies and rounds bfloat16 natively outside the MMA.
        converts_fp8: Triton converts the `fp8` type with the device's instructions, rather than by emulation.
        has_nvfp4: The MMA takes blocks of 16 e2m1 values with their e4m3 scales.
    """

    fp8: torch.dtype | None = None
    has_mx: bool = False
    unpack_threads: int = 4
    has_bfloat16_math: bool = True
    converts_fp8: bool = True
    has_nvfp4: bool = False


@dataclass(frozen=True)
class QuantStrategy:
    """How a kernel multiplies quantized weights. The defaults work for any layer on any device.

    Attributes:
        operand: The 8-bit type of both MMA operands, with uint8 for pairs of e2m1. With None, the weights are
            dequantized in registers.
        unpack_threads: If nonzero, a GEMM unpacks whole 32-bit words, and reads activations that were permuted along K
            for this many threads.
        has_fp8: The device converts e4m3 natively.
        block_scaled: The MMA applies both operands' block scales.
        emulates_bfloat16: Weights are dequantized in float32, and integer instructions round them to bfloat16.
    """

    operand: torch.dtype | None = None
    unpack_threads: int = 0
    has_fp8: bool = False
    block_scaled: bool = False
    emulates_bfloat16: bool = False

    @classmethod
    def for_gemm(cls, spec: ExpertsSpec, aligned: bool, instructions: Instructions) -> "QuantStrategy":
        """Return the fastest strategy for a GEMM. `aligned` is as in `Problem`."""
        quantization = spec.quantization
        if quantization is None or quantization.group_index or spec.dtype == torch.float32:
            return cls()
        inputs, operand = quantization.format.inputs, None
        is_regular = aligned and spec.hidden_size % 32 == spec.intermediate_size % 32 == 0
        if inputs is not None and inputs.scale == "float":
            operand = torch.int8 if inputs.element == "int8" else instructions.fp8
        elif inputs and is_regular and (instructions.has_mx if inputs.scale == "e8m0" else instructions.has_nvfp4):
            return cls(torch.uint8 if inputs.element == "e2m1" else torch.float8_e4m3fn, block_scaled=True)
        needs_no_unpacking = operand is not None and quantization.format.weights.element != "int4"
        emulates_bfloat16 = operand is None and spec.dtype == torch.bfloat16 and not instructions.has_bfloat16_math
        return cls(
            operand,
            instructions.unpack_threads if is_regular and not needs_no_unpacking else 0,
            emulates_bfloat16=emulates_bfloat16,
        )

    @classmethod
    def for_gemv(cls, instructions: Instructions) -> "QuantStrategy":
        return cls(has_fp8=instructions.converts_fp8 and instructions.fp8 == torch.float8_e4m3fn)
