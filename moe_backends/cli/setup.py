"""The options that say where and how a command runs."""

from dataclasses import dataclass

import torch

from moe_backends.base.checks import check_choice, check_int
from moe_backends.base.devices import resolve_device
from moe_backends.base.limits import MAX_TOKENS
from moe_backends.quantization.formats import FORMATS

DTYPES = {
    "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32,
    "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32,
}  # fmt: skip


@dataclass(frozen=True)
class Setup:
    dtype: torch.dtype | None
    device: torch.device
    backend: str | None
    quantization: str | None

    @classmethod
    def parse(
        cls, dtype: str | None, device: str | None, backend: str | None, quantization: str | None = None
    ) -> "Setup":
        if dtype is not None:
            check_choice("--dtype", dtype, DTYPES)
        if quantization is not None:
            check_choice("--quantization", quantization, [*FORMATS, "none"])
        resolved = resolve_device(device)
        if resolved.type == "meta":
            raise ValueError("--device meta cannot run a layer; name a real device, such as cpu")
        return cls(DTYPES[dtype] if dtype else None, resolved, backend, quantization)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--tokens must be comma-separated positive integers, such as 1,16,128; got {text!r}")
    check_int("--tokens", max(map(int, parts)), 1, MAX_TOKENS)
    return [int(part) for part in parts]
