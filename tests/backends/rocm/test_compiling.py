"""The shipped tiles compile for each AMD target, fit it, and use its matrix instructions with the right operands."""

import json
import re
from pathlib import Path

import pytest

from moe_backends.quantization.formats import FORMATS
from moe_backends_rocm.gpu_info import GPUS
from tests.support.processes import python

pytest.importorskip("triton")

DENSE = {"torch.bfloat16": r"f32_16x16x\d+_?bf16(_1k)?", "torch.float16": r"f32_16x16x\d+_?f16"}
FP8 = {"gfx942": "f32_16x16x32_fp8_fp8", "gfx950": "f32_16x16x(32_fp8_fp8|128_f8f6f4)"}


def compiled(target, scope):
    arguments = "-m", "tests.backends.rocm.compile_report", target, scope
    return json.loads(python(*arguments, cwd=Path(__file__).parents[3], timeout=3600, TRITON_INTERPRET=None).stdout)


def expected_mfma(target, kernel):
    """Return a pattern for the whole MFMA name, because an emulated type also uses some MFMA."""
    name, has_whole_blocks = kernel["format"], kernel["hidden"] % 32 == 0
    if kernel["dtype"] == "torch.float32":
        return "f32_16x16x4_?f32"
    if name in ("w8a8-int8", "w4a8"):
        return r"i32_16x16x\d+_?i8"
    if name in ("fp8-block", "w8a8-fp8") and target in FP8:
        return FP8[target]
    if name in ("mxfp8", "w4a4-mxfp4") and target == "gfx950" and has_whole_blocks:
        return "scale_f32_16x16x128_f8f6f4"
    return DENSE[kernel["dtype"]]


@pytest.mark.parametrize("scope", ["shipped", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("target", GPUS)
def test_every_kernel_compiles_and_fits(target, scope):
    kernels = compiled(target, scope)
    names = {"_route", "_rank", "_scatter", "_act_quant", "_grouped_gemm", "_combine", "_gate_up", "_down", "_shrink"}
    assert {kernel["kernel"] for kernel in kernels} == names | {"_logits_gemv", "_split_weight", "_logits_gemm"}
    assert {kernel["format"] for kernel in kernels if kernel["mfmas"]} == {None, *FORMATS}
    for kernel in kernels:
        assert kernel["lds"] <= GPUS[target].lds, kernel  # the compiler leaves that check to the launch
        assert kernel["threads"] <= 1024, kernel
        assert kernel["spills"] == [0, 0, 0], kernel
        assert not kernel["scattered"], kernel
        assert bool(kernel["mfmas"]) == (kernel["kernel"] in ("_grouped_gemm", "_shrink", "_logits_gemm")), kernel
        expected = {mfma for mfma in kernel["mfmas"] if re.fullmatch(f"v_mfma_{expected_mfma(target, kernel)}", mfma)}
        assert expected or kernel["kernel"] != "_grouped_gemm", kernel
        for mfma in kernel["mfmas"]:
            assert mfma in expected or (
                (kernel["adapters"] or kernel["kernel"] == "_logits_gemm")
                and re.fullmatch(f"v_mfma_{DENSE[kernel['dtype']]}", mfma)
            ), kernel
            if "f8f6f4" in mfma:  # its operands are e4m3 unless these fields say otherwise
                assert kernel["element_codes"] == ["blgp:4", "cbsz:4"] * (kernel["format"] == "w4a4-mxfp4"), kernel


@pytest.mark.parametrize("scope", ["training", pytest.param("every training", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("target", GPUS)
def test_the_backward_compiles_and_fits(target, scope):
    kernels = compiled(target, scope)
    assert {"_stable_rank", "_activation_backward", "_transpose", "_wgrad"} <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["lds"] <= GPUS[target].lds, kernel
        assert kernel["spills"] == [0, 0, 0], kernel
        assert not kernel["scattered"], kernel
        assert bool(kernel["mfmas"]) == (kernel["kernel"] in ("_grouped_gemm", "_shrink", "_wgrad")), kernel
