"""The CUDA and ROCm backends on a CPU, through Triton's interpreter.

The interpreter stores bfloat16 and FP8 as raw integers, and silently computes on those. `repair` patches it so that
casts, arithmetic and dot products (scaled ones too) go through torch, and so that `fma` rounds only once. The patches
touch Triton's internals, so `test_interpreter.py` checks them.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe_backends.backend import Capabilities
from moe_backends.kernels.backend import FEATURES
from moe_backends.kernels.launch.platform import no_pdl_wait
from moe_backends_cuda.backend import CudaBackend
from moe_backends_cuda.gpu_info import GpuInfo
from moe_backends_cuda.platform import CudaPlatform
from moe_backends_rocm.backend import RocmBackend
from moe_backends_rocm.gpu_info import GPUS
from moe_backends_rocm.platform import RocmPlatform
from tests.support.interpreter_speed import speed_up

FP8 = {tl.float8e4nv.name: torch.float8_e4m3fn, tl.float8e4b8.name: torch.float8_e4m3fnuz}
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


class InterpretedBackend(CudaBackend):
    """The real kernels with a Hopper GPU's tiles."""

    name = "interpreted"
    device_type = "cpu"

    def probe(self, device):
        return Capabilities(FEATURES, "Triton's interpreter")

    def platform(self, device):
        platform = CudaPlatform(GpuInfo.of("interpreted", (9, 0)))
        platform.pdl_wait, platform.prefetch, platform.discard = no_pdl_wait, None, None
        return platform


class InterpretedRocm(RocmBackend):
    """The real kernels with an AMD GPU's tiles and types."""

    device_type = "cpu"

    def __init__(self, target):
        self.name, self.gpu = f"interpreted-{target}", GPUS[target]

    def probe(self, device):
        return Capabilities(FEATURES, "Triton's interpreter")

    def platform(self, device):
        return RocmPlatform(self.gpu)


def _dequantize_mx(handle, scales, k_axis):
    """Return MX or NVFP4 values as float32, with K as the last axis."""
    values = np.moveaxis(_widen(handle).data, k_axis, 1)
    if values.dtype == np.uint8:
        values = E2M1[np.stack([values & 15, values >> 4], 2)].reshape(len(values), -1)
    if scales.dtype.scalar == tl.float8e4nv:
        return values * _widen(scales).data.repeat(16, 1)
    return values * torch.from_numpy(np.array(scales.data)).view(torch.float8_e8m0fnu).float().numpy().repeat(32, 1)


def _widen(handle):
    if handle.data.itemsize > 2:
        return handle
    if handle.dtype.scalar.name in FP8:
        values = torch.from_numpy(np.array(handle.data).view(np.uint8)).view(FP8[handle.dtype.scalar.name]).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@functools.cache
def repair():
    builder = interpreter.InterpreterBuilder
    cast, dot, binary, patch = (
        builder.cast_impl,
        builder.create_dot,
        builder.binary_op,
        interpreter._patch_lang_tensor,
    )

    def cast_impl(self, source, target):
        source = _widen(source)
        if target.scalar.name in FP8:
            rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).to(FP8[target.scalar.name])
            return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), target.scalar)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(self, left, right, op):
        result = binary(self, _widen(left), _widen(right), op)
        if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool:
            return cast_impl(self, result, tl.bfloat16)
        # A comparison keeps its operands' type, which Triton 3.9 then refuses as a mask once it is broadcast.
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def fma(self, *operands):
        first, second, addend = (operand.data.astype(np.float64) for operand in operands)
        return interpreter.TensorHandle((first * second + addend).astype(np.float32), tl.float32)

    def dot_scaled(self, left, left_scales, _left_format, right, right_scales, *rest):
        product = _dequantize_mx(left, left_scales, 1) @ _dequantize_mx(right, right_scales, 0).T
        return interpreter.TensorHandle(product + rest[-1].data, tl.float32)

    def patch_tensor(tensor, scope):
        patch(tensor, scope)  # Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_core(language, scope, patch_rest=interpreter._patch_lang_core):
        patch_rest(language, scope)  # Triton 3.6 leaves FNUZ out
        to_ir = language.dtype.to_ir
        scope.set_attr(language.dtype, "to_ir", lambda self, ir: self if self.name in FP8 else to_ir(self, ir))

    builder.cast_impl, builder.binary_op, interpreter._patch_lang_tensor = cast_impl, binary_op, patch_tensor
    interpreter._patch_lang_core = patch_core
    builder.create_fma, builder.create_dot_scaled = fma, dot_scaled
    builder.get_bf16 = lambda self, value: cast_impl(self, self.get_fp32(value), tl.bfloat16)
    builder.create_fp_to_fp = lambda self, source, target, rounding: cast_impl(self, source, target)
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    np.seterr(all="ignore")  # kernels rely on exp() overflowing to infinity
    speed_up()
