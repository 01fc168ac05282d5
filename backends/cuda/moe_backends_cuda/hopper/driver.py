"""Loading and launching the kernel through NVIDIA's driver."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from moe_backends_cuda.hopper.toolchain import ToolchainError

MAP_BYTES = 128
_SWIZZLES = {
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_PROMOTIONS = {
    128: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}


class Kernel:
    """A cubin that is loaded on the current device. It is never unloaded."""

    def __init__(self, cubin: bytes, name: bytes, threads: int, shared_bytes: int) -> None:
        self._device, self._threads, self._shared_bytes = torch.cuda.current_device(), threads, shared_bytes
        try:
            if not int(_checked(driver.cuCtxGetCurrent())):  # this thread has launched nothing yet
                _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(self._device))))
            module = _checked(driver.cuModuleLoadData(cubin))
            self._function = _checked(driver.cuModuleGetFunction(module, name))
            max_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, max_shared, shared_bytes))
            # Blocks of two kernels share an SM only if they agree on how much of its L1 cache is shared memory.
            carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _checked(driver.cuFuncSetAttribute(self._function, carveout, 100))
        except RuntimeError as error:
            raise ToolchainError(f"the kernel did not load: {error}") from error
        self.multiprocessors: int = torch.cuda.get_device_properties(self._device).multi_processor_count

    def __call__(self, blocks: int, maps: bytes, words: Sequence[int]) -> None:
        """Launch on the current stream. `maps` has two arguments of equal size or none, and `words` has the last."""
        packed = ctypes.create_string_buffer(maps + struct.pack(f"{len(words)}Q", *words))
        start = ctypes.addressof(packed)
        pointers = (ctypes.c_void_p * 3)(start, start + len(maps) // 2, start + len(maps))
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        config = _config(blocks, self._threads, self._shared_bytes, stream)
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))


def checked_addresses(
    owner: str, tensors: Sequence[torch.Tensor | None], dtypes: Sequence[torch.dtype | None]
) -> list[int]:
    """Return the addresses, with 0 for None. A dtype of None stands for any of one byte.

    A kernel takes raw addresses, so it would misread a tensor that was moved or cast by itself.
    """
    addresses = []
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if tensor is not None and not tensor.is_cuda:
            raise ValueError(f"a tensor of {owner} is not on the GPU; move the whole layer with .to()")
        if tensor is not None and tensor.dtype != dtype and (dtype or tensor.itemsize != 1):
            raise ValueError(f"a tensor of {owner} has become {tensor.dtype}; cast the whole layer with .to()")
        addresses.append(0 if tensor is None else tensor.data_ptr())
    return addresses


@functools.lru_cache(maxsize=4096)
def tensor_map(
    address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], l2_promotion: int = 128
) -> bytes:
    """Return a TMA descriptor of a byte tensor, with dimensions innermost first.

    It depends only on the arguments, so a cached one cannot go stale. L2 fetches `l2_promotion` bytes at a time.
    """
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[box[0]],
            _PROMOTIONS[l2_promotion],
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


@functools.lru_cache(maxsize=4096)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """Return a launch config with programmatic dependent launch, which the Triton kernels also use."""
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [overlap], 1
    return config


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVIDIA's driver returned {result[0].name}")
    return result[-1]
