"""The checks and constants with which the operators' contracts are written."""

import torch

SOC_VERSIONS = {"310P": 202, "A2": 222, "A3": 253, "A5": 260}
DTYPE_CODES = {
    "int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297,
}  # fmt: skip
# A dtype reaches an operator as an integer: torch's own number for it, or torch_npu's.
DTYPES = {
    1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16, 16: torch.quint4x2,
    23: torch.float8_e5m2, 24: torch.float8_e4m3fn, 291: torch.float8_e5m2, 292: torch.float8_e4m3fn,
    293: torch.float8_e8m0fnu, 296: torch.float4_e2m1fn_x2,
}  # fmt: skip
HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32
FLOAT8S = torch.float8_e4m3fn, torch.float8_e5m2


ND, NZ = 2, 29


class Forbidden(RuntimeError):
    """The vendor's documentation forbids this call on this chip."""


def require(condition, rule):
    if not condition:
        raise Forbidden(rule)


def covered(condition, what):
    if not condition:
        raise NotImplementedError(f"the model does not cover {what}")


def absent(**arguments):
    for name, value in arguments.items():
        require(value is None, f"{name} must be left out")


def expect(name, tensor, dtypes, *shapes):
    """Require one of `dtypes`, and one of `shapes` if any are given. None in a shape matches any size."""
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    require(tensor is not None, f"{name} is required")
    require(tensor.dtype in dtypes, f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    fits = any(
        len(shape) == tensor.dim() and all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=True))
        for shape in shapes
    )
    require(fits or not shapes, f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(tensor.shape)}")


def within(name, tensor, lowest, end):
    require(((tensor >= lowest) & (tensor < end)).all(), f"{name} must lie in [{lowest}, {end})")


def format_of(tensor):
    """Return ND or NZ. torch_npu keeps that with the storage, and leaves a tensor's shape and strides as they are."""
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def is_whole_nz(name, tensor):
    """Return whether a weight is NZ. Its kernel is given the whole storage, so it must then not be a part of one."""
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    require(is_whole or format_of(tensor) == ND, f"{name} must not be a slice of an NZ tensor")
    return format_of(tensor) == NZ


def floats_of(chip):
    return (torch.float16, torch.float32) if chip == "310P" else FLOATS


def undefined(shape, dtype):
    """Return stand-in uninitialized memory. All-ones bits are NaN in every float type, and in an MX scale."""
    byte = 255 if dtype.is_floating_point or dtype == torch.uint8 else 119
    return torch.full((torch.Size(shape).numel() * dtype.itemsize,), byte, dtype=torch.uint8).view(dtype).view(shape)


def padded(defined, rows):
    """Return `defined` followed by undefined rows, `rows` in all."""
    result = undefined((rows, *defined.shape[1:]), defined.dtype)
    result[: len(defined)] = defined
    return result
