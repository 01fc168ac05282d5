"""Argument checks whose messages name the argument, what it should be and what it was."""

import sys
from collections.abc import Collection

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def check_int(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < value <= sys.float_info.max:  # an int can be too large for a float
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOaeio" else "a"
        raise TypeError(f"{name} must be {article} {kind.__name__}, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_tensor(
    name: str, value: torch.Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device} but the weights are on {device}; move it there")


def check_shape(name: str, value: torch.Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {meaning} = {list(shape)}")


def as_rows(name: str, value: torch.Tensor, x: torch.Tensor, width: int, meaning: str) -> torch.Tensor:
    """Return `value` as [tokens, width]. It may already have that shape, or have the leading dimensions of `x`."""
    if x.dim() == 2 and value.shape == (x.shape[0], width):  # the usual case, which is checked first for speed
        return value
    if value.dim() != 2 and value.shape == (*x.shape[:-1], width):
        return value.reshape(-1, width)
    check_shape(name, value, (x.numel() // x.shape[-1], width), f"[tokens, {meaning}]")
    return value


def check_out(out: torch.Tensor, x: torch.Tensor, needs_gradients: bool) -> None:
    """Raise unless `out` can take the output for the tokens `x`."""
    check_tensor("out", out, (x.dtype,), x.device)
    check_shape("out", out, x.shape, "that of x")
    if not out.is_contiguous():
        raise ValueError("out must be contiguous")
    if needs_gradients or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("a call with out= gives no gradients; leave out= out, or call under torch.no_grad()")


def check_tokens(x: torch.Tensor, hidden_size: int, dtype: torch.dtype, device: torch.device) -> None:
    check_tensor("x", x, (dtype,), device)
    if not x.dim() or x.shape[-1] != hidden_size:
        raise ValueError(f"x has shape {list(x.shape)}; its last dimension must be hidden_size = {hidden_size}")
