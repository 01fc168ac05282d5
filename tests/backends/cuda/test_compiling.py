"""The shipped tiles compile for each architecture, fit it, and use its matrix instructions."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

from moe_backends.quantization.formats import FORMATS
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.processes import without_interpreter

pytest.importorskip("triton")
import triton

from moe_backends import kernels as kernels_package
from tests.support.compile_report import SAMPLED_FORMATS, report
from tests.support.machine_code import overwritten_operands, scattered_reductions

ARCHITECTURES = 80, 89, 90, 100, 120


def shared_out(*sharing):
    """Compiling is slow, so these architectures share out the cases. With --exhaustive, all compile more of them."""
    whole = [pytest.param(each, (), id=f"{each}-whole", marks=pytest.mark.exhaustive) for each in ARCHITECTURES]
    shares = [pytest.param(each, sharing, id=f"{each}-share") for each in sharing]
    return pytest.mark.parametrize(("architecture", "sharing"), shares + whole)


@shared_out(*ARCHITECTURES)
def test_every_kernel_compiles_and_fits(architecture, sharing):
    kernels = without_interpreter(report, architecture, "dense", sharing)
    gpu = GpuInfo.of("offline", divmod(architecture, 10))
    instruction = {90: "wgmma", 100: "tcgen05.mma"}.get(architecture, "mma.sync")
    assert {kernel["kernel"] for kernel in kernels} == {
        "_logits_gemv",
        "_round_weight",
        "_sum_splits",
        "_logits_gemm",
        "_route",
        "_rank",
        "_scatter",
        "_grouped_gemm",
        "_combine",
        "_gate_up",
        "_down",
    }
    for kernel in kernels:
        instructions = kernel["instructions"]
        assert kernel["shared"] <= gpu.shared_memory, kernel
        assert kernel["stack"] == 0, kernel
        assert not kernel["overwritten"], kernel
        assert not kernel["scattered"], kernel
        assert ".tf32" not in instructions, kernel
        assert ("griddepcontrol.wait" in instructions) == (architecture >= 90), kernel
        if kernel["kernel"] == "_grouped_gemm" and kernel["tokens"] == 8192 and kernel["dtype"] != "torch.float32":
            assert instruction in instructions, kernel
            assert ("cp.async.bulk" in instructions) == (architecture in (90, 100)), kernel


@shared_out(80, 90, 100, 120)
def test_formats_compile_fit_and_use_8_bit_instructions_where_there_are_any(architecture, sharing):
    kernels = without_interpreter(report, architecture, "formats", sharing)
    formats = {kernel["format"] for kernel in kernels if kernel["kernel"] == "_grouped_gemm"}
    assert formats >= (SAMPLED_FORMATS[architecture] if sharing else {*FORMATS})
    for kernel in kernels:
        assert kernel["shared"] <= GpuInfo.of("offline", divmod(architecture, 10)).shared_memory, kernel
        assert kernel["stack"] == 0, kernel
        assert not kernel["overwritten"], kernel
        assert not kernel["converted_constants"], kernel
        assert not kernel["scattered"], kernel
        assert kernel["stored_in_loop"] <= 4, kernel  # a scale may pass through shared memory, but no weight
        if kernel["kernel"] != "_grouped_gemm":
            continue
        assert {"mma.sync", "wgmma", "tcgen05.mma"} & set(kernel["instructions"]), kernel
        is_fp4 = kernel["format"] == "w4a4-nvfp4" and architecture >= 100
        assert ("mxf4nvf4" in kernel["instructions"]) == is_fp4, kernel
        if architecture != 100:  # which has the types in a descriptor
            assert (".s8.s8" in kernel["instructions"]) == (kernel["format"] in ("w8a8-int8", "w4a8")), kernel
            if kernel["tokens"] == 8192:  # Hopper's FP8 needs tiles of 64 rows
                is_fp8 = kernel["format"] in ("fp8-block", "w8a8-fp8") and architecture >= 89
                assert (".e4m3.e4m3" in kernel["instructions"]) == is_fp8, kernel


def test_the_decode_kernels_keep_their_weights_in_registers():
    """If the threads of a GEMV's loads do not line up, a tile of weights takes 2 KiB or more of shared memory."""
    kernels = without_interpreter(report, 90, "decode")
    shared = [kernel["shared"] for kernel in kernels if kernel["kernel"] == "_down"]
    assert len(shared) == 3
    assert max(shared) <= 1024


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapters_compile_and_fit_in_every_format(architecture):
    kernels = without_interpreter(report, architecture, "adapters")
    assert {kernel["format"] for kernel in kernels if kernel["kernel"] == "_shrink"} == {None, *FORMATS}
    for kernel in kernels:
        assert kernel["shared"] <= GpuInfo.of("offline", divmod(architecture, 10)).shared_memory, kernel
        assert not any(kernel[fault] for fault in ("overwritten", "converted_constants", "scattered")), kernel
        assert kernel["stack"] == 0 or architecture < 100, kernel


@shared_out(80, 90, 100)
def test_the_backward_compiles_and_fits(architecture, sharing):
    kernels = without_interpreter(report, architecture, "training", sharing)
    assert {"_stable_rank", "_activation_backward", "_transpose", "_wgrad"} <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared"] <= GpuInfo.of("offline", divmod(architecture, 10)).shared_memory, kernel
        assert not any(kernel[fault] for fault in ("overwritten", "converted_constants", "scattered")), kernel
        assert ".tf32" not in kernel["instructions"], kernel
        assert kernel["stack"] == 0 or (not sharing and architecture < 100), kernel


def test_an_operand_that_is_overwritten_too_early_is_noticed():
    product, write = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0", "HMUL2.BF16_V2 R11, R2, R3"
    assert overwritten_operands([write, product, "WARPGROUP.DEPBAR.LE gsb0, 0x1"]) == [write]
    assert not overwritten_operands([write, product, "WARPGROUP.DEPBAR.LE gsb0, 0x0"])


def test_a_reduction_over_scattered_lanes_is_noticed():
    ir = """#linear = #ttg.linear<{lane = [[0, 2], [0, 4], [0, 8], [1, 0], [0, 1]], warp = []}>
        "tt.reduce"(%values) <{axis = AXIS : i32}> ({ }) : (tensor<2x16xi32, #linear>)"""
    assert scattered_reductions(ir.replace("AXIS", "1"))
    assert not scattered_reductions(ir.replace("AXIS", "0"))


def test_no_kernel_reads_a_global_constant():
    """Whether Triton 3.6 hashes a global depends on the order of first use, so other processes would recompile."""
    for module in pkgutil.walk_packages(kernels_package.__path__, "moe_backends.kernels."):
        members = vars(importlib.import_module(module.name))
        assert not [name for name, value in members.items() if isinstance(value, triton.language.constexpr)]


def test_no_kernel_calls_a_function_of_the_triton_module():
    """SGLang replaces `triton.next_power_of_2` with a plain function, which a kernel cannot refer to."""
    root = Path(__file__).parents[3]
    kernels = [
        node
        for folder in ("moe_backends", "backends")
        for path in (root / folder).rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    assert len(kernels) > 50
    assert [kernel.name for kernel in kernels if any("triton." in ast.unparse(line) for line in kernel.body)] == []


def test_do_not_specialize_names_real_parameters():
    """Triton ignores an unknown name, and `Launcher` would then reuse code that was specialized for one value."""
    checked = 0
    for path in Path(kernels_package.__path__[0]).rglob("*.py"):
        for function in (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)):
            for keyword in (each for call in function.decorator_list for each in getattr(call, "keywords", ())):
                if keyword.arg == "do_not_specialize":
                    assert set(ast.literal_eval(keyword.value)) <= {arg.arg for arg in function.args.args}, path
                    checked += 1
    assert checked
