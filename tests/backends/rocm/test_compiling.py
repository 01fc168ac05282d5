"""The shipped tiles compile for each AMD target, fit it, and use its matrix instructions with the right operands."""

import itertools
import re

import pytest

from moe_backends.quantization.formats import FORMATS
from moe_backends_rocm.gpu_info import GPUS
from tests.support.processes import without_interpreter

pytest.importorskip("triton")
from tests.backends.rocm.compile_report import FAMILIES, report, report_alternatives, sampled_formats

DENSE = {"torch.bfloat16": r"f32_16x16x\d+_?bf16(_1k)?", "torch.float16": r"f32_16x16x\d+_?f16"}
FP8 = r"f32_16x16x(\d+_fp8_fp8|128_f8f6f4)"
FP4_CODES = {64: ["blgp:4", "cbsz:4"], 32: ["matrix_a_fmt:MATRIX_FMT_FP4", "matrix_b_fmt:MATRIX_FMT_FP4"]}
MATMULS = "_grouped_gemm", "_shrink", "_logits_gemm", "_wgrad"


def shared_out(sharing):
    """Compiling is slow, so these targets share out the cases. With --exhaustive, each family compiles many more."""
    whole = [pytest.param(each, True, id=f"{each}-whole", marks=pytest.mark.exhaustive) for each in FAMILIES]
    shares = [pytest.param(each, False, id=f"{each}-share") for each in sharing]
    return pytest.mark.parametrize(("target", "exhaustive"), shares + whole)


def expected_mma(gpu, kernel):
    """Return a pattern for the whole instruction name, because an emulated type also uses some matrix instruction."""
    name, has_whole_blocks = kernel["format"], kernel["hidden"] % 32 == 0
    if kernel["dtype"] == "torch.float32":
        return "f32_16x16x4_?f32"
    if name in ("w8a8-int8", "w4a8"):
        return r"i32_16x16x\d+_?iu?8"
    if name in ("fp8-block", "w8a8-fp8") and gpu.fp8:
        return FP8
    if name in ("mxfp8", "w4a4-mxfp4") and gpu.has_mx and has_whole_blocks:
        return "scale_f32_16x16x128_f8f6f4"
    return DENSE[kernel["dtype"]]


def check_fits(gpu, kernel):
    assert kernel["lds"] <= gpu.lds, kernel  # the compiler leaves that check to the launch
    assert kernel["threads"] <= 1024, kernel
    assert kernel["spills"] == [0, 0, 0], kernel
    assert not kernel["scattered"], kernel
    lacks_instruction = gpu.is_radeon and kernel["dtype"] == "torch.float32"
    assert bool(kernel["mmas"]) == (kernel["kernel"] in MATMULS and not lacks_instruction), kernel


@shared_out(GPUS)
def test_every_kernel_compiles_and_fits(target, exhaustive):
    kernels, gpu = without_interpreter(report, target, False, exhaustive), GPUS[target]
    assert kernels
    if target in FAMILIES:
        names = {"_route", "_rank", "_scatter", "_act_quant", "_grouped_gemm", "_combine", "_gate_up", "_down"}
        names |= {"_shrink", "_lora_activate", "_route_quant", "_logits_gemv", "_round_weight", "_logits_gemm"}
        names |= {"_sum_splits"}
        assert {kernel["kernel"] for kernel in kernels} == names
        formats = {kernel["format"] for kernel in kernels if kernel["mmas"] and kernel["kernel"] == "_grouped_gemm"}
        assert formats >= ({None, *FORMATS} if exhaustive else sampled_formats(gpu))
    prefix = "mfma" if gpu.warp_size == 64 else "wmma"
    for kernel in kernels:
        check_fits(gpu, kernel)
        expected = {mma for mma in kernel["mmas"] if re.fullmatch(f"{prefix}_{expected_mma(gpu, kernel)}", mma)}
        assert expected or kernel["kernel"] != "_grouped_gemm" or not kernel["mmas"], kernel
        for mma in kernel["mmas"]:
            assert mma in expected or (
                (kernel["adapters"] or kernel["kernel"] == "_logits_gemm")
                and re.fullmatch(f"{prefix}_{DENSE[kernel['dtype']]}", mma)
            ), kernel
            if "f8f6f4" in mma:  # its operands are e4m3 unless these fields say otherwise
                assert kernel["element_codes"] == FP4_CODES[gpu.warp_size] * (kernel["format"] == "w4a4-mxfp4"), kernel


@shared_out(FAMILIES)
def test_the_backward_compiles_and_fits(target, exhaustive):
    kernels = without_interpreter(report, target, True, exhaustive)
    assert {"_stable_rank", "_activation_backward", "_transpose", "_wgrad"} <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        check_fits(GPUS[target], kernel)


@pytest.mark.parametrize(
    ("target", "quantization", "tokens"),
    [
        ("gfx942", None, 16),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in itertools.product(FAMILIES, (None, "fp8-block", "w4a16", "mxfp8"), (1, 8192))
        ),
    ],
)
def test_the_tuners_tiles_compile_and_fit(target, quantization, tokens):
    kernels = without_interpreter(report_alternatives, target, quantization, tokens)
    assert len(kernels) == (8 if quantization and tokens == 1 else 6)
    for kernel in kernels:
        assert kernel["lds"] <= GPUS[target].lds, kernel
        assert not kernel["scattered"], kernel
