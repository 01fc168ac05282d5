"""The CUDA backend on a CPU, through Triton's interpreter.

The interpreter keeps bfloat16 and FP8 as raw integers and computes on those, silently. `repair` makes its casts,
arithmetic and dot products go through torch, and its `fma` round once. These are Triton's internals, and
`test_interpreter.py` checks the repair.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe_backends.backend import Capabilities
from moe_backends.kernels.platform import no_fence
from moe_backends_cuda.backend import FEATURES, CudaBackend
from moe_backends_cuda.card import Card
from moe_backends_cuda.platform import CudaPlatform


class InterpretedBackend(CudaBackend):
    """The real kernels with a Hopper card's tiles."""

    name = "interpreted"
    device_type = "cpu"

    def probe(self, device):
        return Capabilities(FEATURES, "Triton's interpreter")

    def platform(self, device):
        platform = CudaPlatform(Card.of("interpreted", (9, 0)))
        platform.fence = no_fence
        return platform


def _widen(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        values = torch.from_numpy(np.array(handle.data).view(np.uint8)).view(torch.float8_e4m3fn).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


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
        if target.scalar == tl.float8e4nv:
            rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).to(torch.float8_e4m3fn)
            return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)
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

    def patch_tensor(tensor, scope):
        patch(tensor, scope)  # Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.binary_op, interpreter._patch_lang_tensor = cast_impl, binary_op, patch_tensor
    builder.create_fma = fma
    builder.get_bf16 = lambda self, value: cast_impl(self, self.get_fp32(value), tl.bfloat16)
    builder.create_fp_to_fp = lambda self, source, target, rounding: cast_impl(self, source, target)
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    np.seterr(all="ignore")  # kernels rely on exp() overflowing to infinity
    _patch_language_once_per_launch()


def _patch_language_once_per_launch():
    """The interpreter patches the whole language again on each call of a helper, which is most of its time."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch_afresh(self, *arguments, **keywords):
        patched.clear()
        return launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
